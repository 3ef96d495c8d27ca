"""The cpu target: llmc's ops as C kernels, compiled for the host when they are first needed."""
