"""Wires a run together and surfaces its outcome."""
