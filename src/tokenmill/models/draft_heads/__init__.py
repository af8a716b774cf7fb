"""Draft heads: small models that read a target's hidden states, and predict its next tokens.

A head's row has a token and, as its features, the hidden state from which that token was drawn.
That is the target's for a known token, and the head's own for a draft token.
"""
