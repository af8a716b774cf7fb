"""Confirms that a model wrote a saved reply, by drawing its tokens again in one pass."""
