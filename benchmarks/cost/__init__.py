"""What the same work costs with each library, at a provider that bills by the published rules of caching."""
