"""`fogorch demo`: a real cluster on loopback, and the example stack that it runs."""
