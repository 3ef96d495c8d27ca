"""Engines of several ranks: a worker process for each, and a driver that looks like any other executor."""
