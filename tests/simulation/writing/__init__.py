"""Programs that write, disturbed in every way and judged by their server alone."""
