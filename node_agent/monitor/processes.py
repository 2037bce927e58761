"""The counters of a task that is a tree of plain processes. Its use of the network cannot be told apart."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress

import psutil

from node_agent.monitor.cgroups import Counters


def read_trees(roots: Collection[int]) -> dict[int, Counters]:
    """Returns the counters of each root's tree, from one walk of the process table."""
    trees: dict[int, list[psutil.Process]] = {}
    children: dict[int, list[psutil.Process]] = {}
    for process in psutil.process_iter(["ppid"]) if roots else ():
        if process.pid in roots:
            trees[process.pid] = [process]
        else:
            children.setdefault(process.info["ppid"], []).append(process)
    totals = {}
    for root, tree in trees.items():
        total: Counter[str] = Counter()
        for process in tree:
            tree.extend(children.pop(process.pid, ()))
            with suppress(psutil.Error):
                total.update(_read(process))
        totals[root] = {metric: float(amount) for metric, amount in total.items()}
    return totals


def _read(process: psutil.Process) -> Counters:
    """A child that ends adds its totals to its parent's, so those of a tree only grow."""
    with process.oneshot():
        memory = process.memory_info()
        counters = {"cpu": sum(process.cpu_times()[:4]), "memory": memory.rss - getattr(memory, "shared", 0)}
        # Only some kernels count I/O.
        with suppress(AttributeError, NotImplementedError, psutil.AccessDenied):
            disk = process.io_counters()
            counters |= {"disk_read": disk.read_bytes, "disk_write": disk.write_bytes}
    return counters
