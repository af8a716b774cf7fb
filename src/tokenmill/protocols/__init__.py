"""The wire formats: JSON to one internal request, and its outputs back to JSON."""
