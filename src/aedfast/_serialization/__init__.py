"""On-disk formats: model files, matrices and temporary rows."""
