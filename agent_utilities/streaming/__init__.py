"""A run as its events."""
