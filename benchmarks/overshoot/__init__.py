"""How far a run gets past its cap, here and with three peers. Prints reports/overshoot.md."""
