"""Event localization: from step scores and mel frames to boxes in time and frequency."""
