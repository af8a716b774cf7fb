"""Guesses at a sequence's next tokens, which one step checks together."""
