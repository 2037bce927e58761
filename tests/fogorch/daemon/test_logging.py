import subprocess
import sys

SCRIPT = """
import logging
from grpc._cython import cygrpc
from fogorch.daemon.manager import start_logging

start_logging()
for error in (cygrpc.ExecuteBatchError("the caller left"), ValueError("a bug")):
    cygrpc._LOGGER.error("in a handler", exc_info=error)
"""


def test_a_reply_that_nobody_waits_for_is_not_logged_as_a_bug():
    logged = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True).stderr
    assert ("the caller left" in logged, "a bug" in logged) == (False, True)
