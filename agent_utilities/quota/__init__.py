"""Tenants' quotas, as rows of a store that many processes share."""
