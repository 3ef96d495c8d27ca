"""Traces architectures into ONNX graphs of llmc ops, and transforms those graphs."""
