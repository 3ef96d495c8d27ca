"""Adapter files, the sites where a graph takes them, and what its slots hold."""
