"""The `cuda` target: cuBLAS and Triton kernels, bound into steps and replayed as CUDA graphs."""
