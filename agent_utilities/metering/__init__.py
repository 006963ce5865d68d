"""Meters model requests and tool calls: the patches and hooks on pydantic-ai through which each asks the ledger."""
