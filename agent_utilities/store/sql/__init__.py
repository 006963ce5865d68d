"""The tables, and the two databases that can hold them."""
