"""The rules of spending. Nothing here does I/O."""
