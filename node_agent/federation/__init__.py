"""A gateway's part in users' own federations: it caches their models, and merges its zone's updates."""
