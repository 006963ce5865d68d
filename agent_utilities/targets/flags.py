"""The names that limits have on a command line. `--help` imports this."""

INPUT_LIMIT = "per_request_input_tokens_limit"


def flag_of(field: str) -> str:
    return f"--{field.replace('_', '-')}"
