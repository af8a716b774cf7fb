"""`tokenmill soak`: a real server under mixed, rude traffic, and what that shows."""
