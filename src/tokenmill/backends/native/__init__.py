"""The CPU backend: C++ kernels, with no PyTorch."""
