"""Users' values and messages as JSON, and back."""
