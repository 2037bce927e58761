"""Where `fogorch` starts, and where every error becomes a message and an exit status."""

import gc
import os
import sys

from fogorch.cli.output import complain, remark
from fogorch.daemon.handover import take_over
from fogorch.errors import FogorchError, InputError

_NEW_OBJECTS_PER_COLLECTION = 20_000


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # It would log every failed handshake by itself.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start a thread for each core.
    gc.set_threshold(_NEW_OBJECTS_PER_COLLECTION)  # With Python's 700, a fifth of a start goes on collecting.
    try:
        if not take_over():
            from fogorch.cli.root import app

            app(prog_name="fogorch")
    except FogorchError as error:
        complain("error", str(error))
        for note in getattr(error, "__notes__", ()):
            remark(note)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        complain("error", str(error))
        # Or Python would try to flush standard output again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    finally:
        gc.freeze()  # Or Python would search all objects once more on its way out.
