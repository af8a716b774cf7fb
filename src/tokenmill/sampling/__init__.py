"""What decides a token or an end."""
