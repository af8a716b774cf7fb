"""The ops contract, and the backends that meet it."""
