"""Backends compile and run an engine's graphs. They see tensors, never requests."""

import os

# ONNX Runtime reads this when it is imported. Its telemetry thread makes a forked child hang at exit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
