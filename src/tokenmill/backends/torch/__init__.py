"""The GPU backend: torch for memory and graphs, and our own Triton kernels."""
