"""Errors, progress, files, staging and processes. Nothing here knows of models."""
