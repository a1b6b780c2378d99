"""Reading label files in the common formats, merging them, and matching them to recordings."""
