"""Strings in, ids out, and back: tokenizers, chat templates, stops, grammars and tool calls."""
