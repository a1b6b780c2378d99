"""Discovery of recordings, and decoding to mono samples at one sample rate."""
