"""Between callers and an engine: prompts to checked requests, events to outputs."""
