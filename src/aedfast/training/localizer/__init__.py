"""Fits the event localizer, from out-of-fold step scores and mel frames."""
