"""The benchmarks and the soak test."""
