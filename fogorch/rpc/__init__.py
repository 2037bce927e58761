"""Calls, streams and the server that answers them."""
