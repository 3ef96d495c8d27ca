"""The OpenAI-compatible HTTP server of `llmc serve`."""
