"""What one key's hostile traffic costs the server, and another key."""
