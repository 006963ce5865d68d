"""Plain data: what callers pass in and what they get back."""
