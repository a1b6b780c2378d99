"""Work on many recordings: threads, Dask and the frame cache."""
