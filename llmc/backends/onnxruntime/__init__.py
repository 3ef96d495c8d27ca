"""The `ort-cpu` and `ort-cuda` targets: the graph lowered for ONNX Runtime."""
