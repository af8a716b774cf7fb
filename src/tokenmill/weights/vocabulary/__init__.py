"""A folder's tokenizer, from any of the files that transformers reads one from."""
