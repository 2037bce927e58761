"""The dashboard: a page in `static/`, and the server on loopback that answers it through a client."""
