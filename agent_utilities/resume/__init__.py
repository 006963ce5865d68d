"""Goes on with a stored run: what its journals show, and how each part of a run starts from that."""
