"""Which KV blocks hold what. The tensors themselves belong to the backend."""
