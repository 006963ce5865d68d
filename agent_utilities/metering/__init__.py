"""All that touches pydantic-ai's seams: each model request and tool call asks the ledger here."""
