"""A stored run as one HTML page, and stored runs as statistics."""
