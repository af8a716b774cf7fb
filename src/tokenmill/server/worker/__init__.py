"""What a server does as a router's worker."""
