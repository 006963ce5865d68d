"""The loop: plan, dispatch, synthesize, verify, recover."""
