"""Keeps runs: the journal to resume from, and the audit log."""
