"""The audit log: its records, their hash chain and their sealing."""
