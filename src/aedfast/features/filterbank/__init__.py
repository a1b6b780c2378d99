"""The features of the default method: pooled energies of learned time-frequency filters."""
