"""`make sample` runs a small cluster, and keeps all that it has stored as `tests/samples/VERSION.tar.xz`.

The keys in it guard nothing. It has an address of its own, since its files name that.
"""

import json
import os
import shutil
import subprocess
import tarfile
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from fogorch.cli.demo.cluster import _kill_all_in
from fogorch.codec import wire
from fogorch.learning.estimator.files import shipped_model, write_model
from fogorch.rpc.joining import pending_key
from fogorch.security.identity import key_to_pem
from fogorch.spec.bundles import Bundle, File
from fogorch.spec.stack import Mount, MountKind, Service
from node_agent.runtime.bundle_files import BundleFiles
from node_agent.runtime.interface import ContainerKey, Launch
from tests.support.fleet import FOGORCH, eventually
from tests.support.serving import in_process, scaler
from tests.support.users import User

FOLDER = Path(__file__).parents[1] / "samples"
QUESTIONS = ("history shop", "users", "models show scaler", "models show line", "federation lineage line")
WRITTEN = {
    "settings.toml": """
format = 1
[agent]
data_dir = "agent"
listen = "127.77.0.1:7400"
name = "one"
runtime = "process"
taint_at = "100"
certificate_life = "3650d"
sample_every = "0.2s"
step = "0.2s"
[controller]
data_dir = "controller"
listen = "127.77.0.1:7500"
[sdn]
data_dir = "sdn"
graphml = "network.graphml"
""",
    "network.graphml": '<graphml><graph><node id="a"/><node id="b"/>'
    '<edge source="a" target="b"/></graph></graphml>',
    "shop.yaml": "{name: shop, services: {web: {image: none, command: sleep 600, environment: {A: b},"
    " x-fogorch: {on_loss: wait}}}}",
    "mappings.yaml": "{version: 1, mappings: [{topic: a/+, provider: p, service: s, resources: {r: int}}]}",
    "site.py": "class Site:\n    def weights(self): return {'w': [0.0]}\n"
    "    def fit(self, weights, round): return {'w': weights['w'] + 1}, 1\n",
}


def admin_in(home):
    user = User(home, home / "agent/admin.toml")
    kept = {key: value for key, value in user.env.items() if key.startswith(("XDG_", "FOGORCH_", "PYTHON"))}
    user.env = kept | {"PATH": "/usr/bin:/bin", "FOGORCH_PASSPHRASE": "a sample's passphrase"}
    return user


@contextmanager
def daemons(admin):
    with ExitStack() as cleanup:
        cleanup.callback(_kill_all_in, admin.home)

        def start(daemon, *flags):
            argv = [*FOGORCH, daemon, "--settings", admin.home / "settings.toml", *flags]
            cleanup.callback(cleanup.enter_context(subprocess.Popen(argv, env=admin.env)).terminate)

        yield start


def await_answer(admin, *words):
    return eventually(lambda: admin.run(*words, status=None).stdout.strip(), f"an answer to {words}")


def place_page(home, content):
    """As an agent with Docker writes a stack's own files. Returns those that it has left alone."""
    bundle = Bundle((File(".", content=content, mode=0o644, uid=os.geteuid(), gid=os.getegid()),))
    mount = Mount(MountKind.BUNDLE, "index.html", "/index.html", blob=wire.digest(bundle))
    launch = Launch(ContainerKey("site", "web", 0), "web", "r1", "", Service("web", "none", mounts=(mount,)))
    return BundleFiles(home / "files").place(replace(launch, bundles={mount.blob: [wire.encode(bundle)]}))


def fill(admin):
    place_page(admin.home, b"old")
    with suppress(InterruptedError), pending_key(admin.home / "joining.toml") as key:
        admin.write("joining.pem", key_to_pem(key))
        raise InterruptedError
    for name, text in WRITTEN.items():
        admin.write(name, text)
    shutil.copy(FOLDER.parents[1] / "sim/scenario/shipped/outage.yaml", admin.home / "scenario.yaml")
    write_model(admin.home / "estimator.npz", shipped_model())
    (admin.home / "scaler.onnx").write_bytes(scaler())
    with daemons(admin) as start:
        start("agent", "--init")
        admin.write("token", await_answer(admin, "token", "--valid", "3650d"))
        for daemon in ("controller", "sdn"):
            start(daemon, "--join", await_answer(admin, "token", f"--{daemon}"))
        await_answer(admin, "models", "list", "--json")
        for command in (
            "deploy shop.yaml --no-pin --wait",
            "scale shop web=2 --wait",
            "user add acme --role provider",
            "node label one site=harbour",
            "taint one lab:avoid",
            "models push scaler scaler.onnx --tag first --meta kind=toy",
            "federation create line --rounds 2",
            "federation start line",
            "federation join line --run site.py:Site",
            "backup fleet.backup",
        ):
            admin.run(*command.split())
        with in_process(admin, "serve", "scaler", "--store", "store") as server:
            server.await_ready()
        admin.write("answers.json", json.dumps({words: admin.ask(*words.split()) for words in QUESTIONS}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        fill(admin_in(Path(folder)))
        FOLDER.mkdir(exist_ok=True)
        with tarfile.open(FOLDER / f"{metadata.version('fogorch')}.tar.xz", "w:xz") as archive:
            archive.add(folder, ".", filter=lambda entry: None if "__pycache__" in entry.name else entry)
