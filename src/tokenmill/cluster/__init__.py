"""What a worker and its routers say to each other."""
