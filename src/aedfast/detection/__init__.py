"""A model applied to segments: margins, probabilities, tags and events."""
