"""Estimates a model's memory and speed on this machine, without running it."""
