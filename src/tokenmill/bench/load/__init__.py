"""What the server costs outside the model: many streams, large requests, and refusals."""
