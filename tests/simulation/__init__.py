"""Random runs against a simulated provider and web site, on a virtual clock. A seed decides everything.

`python -m tests.simulation SEED` replays one, and prints all that happened.
"""
