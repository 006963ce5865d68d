"""Tenants' quotas, as rows that many processes share."""
