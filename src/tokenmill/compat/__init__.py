"""What lets vLLM's commands and scripts run: its arguments, its modules and their helpers."""
