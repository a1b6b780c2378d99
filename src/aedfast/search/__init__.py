"""The search index of an audio archive, and search by example."""
