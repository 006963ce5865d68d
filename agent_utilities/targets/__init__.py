"""What a command or a server runs: a Python object by its name, or a graph file."""
