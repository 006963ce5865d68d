"""What each interface costs, from the smallest input to one of ten times the usual size."""
