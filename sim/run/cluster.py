"""The Dask cluster that long series of runs are spread over."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from distributed import Client, KilledWorker

from fogorch.cli.output import remark
from fogorch.errors import FogorchError


@contextmanager
def dask_client(address: str, processes: int) -> Iterator[Client]:
    """With no `address`, it starts that many processes here."""
    local = {"n_workers": processes, "threads_per_worker": 1, "memory_limit": 0, "host": "127.0.0.1"}
    local |= {"dashboard_address": None, "silence_logs": logging.CRITICAL}
    try:
        client = Client(address, timeout=10) if address else Client(**local)
    except (OSError, ValueError) as error:
        raise FogorchError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        if not client.nthreads():
            remark(f"{address} has no workers yet; waiting for one")
        try:
            yield client
        except KilledWorker as error:
            raise FogorchError(
                f"a run keeps ending its worker, which may be short of memory: {error}"
            ) from None
