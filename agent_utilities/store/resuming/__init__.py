"""What a run that goes on knows of the work before it."""
