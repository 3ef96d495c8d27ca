"""Turns a checkpoint into an engine folder."""
