"""Images: fetching, decoding, and cutting into tiles. All of it runs on the request's thread."""
