"""HTTP, SSH, polls and approvals: every external call is scoped, counted, and never doubled."""
