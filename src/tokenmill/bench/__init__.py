"""Workloads, and the limit that the machine sets on them."""
