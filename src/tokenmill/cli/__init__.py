"""Commands and their display."""
