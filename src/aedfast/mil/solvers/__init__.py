"""The optimisers behind the bag classifiers."""
