"""Mixtures of diagonal Gaussians, and the encodings built on them."""
