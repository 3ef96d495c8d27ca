"""Lazy recipes, tensor files and quantised matrices."""
