"""Encodes users' values and messages as JSON, and decodes them again."""
