"""Replicas on Ray Serve, behind this process's router."""
