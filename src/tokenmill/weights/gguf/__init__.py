"""GGUF files, translated to the names and layouts of a Hugging Face folder."""
