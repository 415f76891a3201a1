"""Films: decoding, encoding, carrying the other streams over, and going on after a crash."""
