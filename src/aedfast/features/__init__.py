"""Samples to frames, and frames to the segments that make a bag."""
