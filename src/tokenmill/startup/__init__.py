"""From options to a running model: its files, its backend, its memory and its drafters."""
