"""Safetensors checkpoints that were quantised before they were published."""
