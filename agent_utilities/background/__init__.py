"""Runs that outlive whoever started them: starting, following and cancelling."""
