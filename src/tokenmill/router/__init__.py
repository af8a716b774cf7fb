"""Chooses a worker for each request, and another if that one fails."""
