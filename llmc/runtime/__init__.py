"""Runs an engine folder: requests, scheduling, the paged cache and speculation."""
