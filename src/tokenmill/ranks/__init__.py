"""The processes of a sharded model's ranks, and the backend that drives them all."""
