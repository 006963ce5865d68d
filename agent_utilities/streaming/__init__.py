"""Streams a run's events to a reader as they happen."""
