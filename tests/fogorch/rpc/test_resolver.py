"""Like a name of mDNS, the address `127.1` is known to the system's resolver and not to gRPC's own."""

import os
import shutil
import subprocess
import sys

import pytest

APART = ["unshare", "--map-root-user", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]
SCRIPT = """
import grpc
import {module}
from concurrent.futures import ThreadPoolExecutor
from fogorch.rpc.channels import channel_options

server = grpc.server(ThreadPoolExecutor(1))
port = server.add_insecure_port("127.0.0.1:0")
server.start()
with grpc.insecure_channel(f"127.1:{{port}}", channel_options("node")) as channel:
    print(channel.unary_unary("/any/Call").future(b"", timeout=60).code().name)
"""


@pytest.mark.parametrize(
    ("module", "chosen", "status"),
    [
        ("fogorch.client", {}, "UNIMPLEMENTED"),
        ("node_agent.transport.grpc_transport", {}, "UNIMPLEMENTED"),
        ("sdn.publisher", {}, "UNIMPLEMENTED"),
        ("fogorch.client", {"GRPC_DNS_RESOLVER": "ares"}, "UNAVAILABLE"),
    ],
)
def test_names_are_resolved_by_the_system_unless_the_user_chose_otherwise(module, chosen, status):
    if not shutil.which("unshare") or subprocess.run([*APART, "true"], capture_output=True).returncode:
        pytest.skip("this needs a network namespace, so that no query leaves the machine")
    env = {name: value for name, value in os.environ.items() if name != "GRPC_DNS_RESOLVER"} | chosen
    argv = [*APART, sys.executable, "-c", SCRIPT.format(module=module)]
    assert subprocess.check_output(argv, env=env, text=True) == f"{status}\n"
