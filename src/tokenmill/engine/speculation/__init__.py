"""Speculative decoding: draft tokens for a sequence, which one step checks together."""
