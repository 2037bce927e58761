"""Fills one node before it starts on the next, which leaves room for large work."""


def score(site, group):
    cpu = site.reserved.cpu_millis / site.capacity.cpu_millis
    memory = site.reserved.memory_bytes / site.capacity.memory_bytes
    return {"full": (cpu + memory) / 2}
