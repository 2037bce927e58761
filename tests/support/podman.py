"""A test host whose engine is Podman, behind its Docker API."""

import contextlib
import json
import os
import shutil

import docker

from tests.support import hosts

_SETTINGS = """
[containers]
default_ulimits = []
[network]
network_backend = "netavark"
network_config_dir = "{home}/networks"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
"""
_REGISTRIES = """
[[registry]]
location = "{workstation}:5000"
insecure = true
"""
_CDI = {
    "cdiVersion": "0.5.0",
    "kind": "nvidia.com/gpu",
    "devices": [
        {"name": name, "containerEdits": {"env": [f"GPU_{name}=here"]}} for name in ("0", "1", "all")
    ],
}


def missing() -> str | None:
    """Why Podman cannot run here, if that is so."""
    return hosts.missing() or (None if shutil.which("podman") else "this needs Podman (Debian: podman)")


def remove_containers(host: hosts.Host) -> None:
    """Of either engine. Podman would give each its time to stop, and minds which one needs which."""
    for container in host.docker.api.containers(all=True):
        with contextlib.suppress(docker.errors.APIError):
            host.docker.api.kill(container["Id"])

    def are_gone() -> bool:
        for container in (left := host.docker.api.containers(all=True)):
            with contextlib.suppress(docker.errors.APIError):
                host.docker.api.remove_container(container["Id"], force=True)
        return not left

    hosts._wait_for(are_gone, "the containers to go")


class PodmanHost(hosts.Host):
    """It has two stand-ins for GPUs, each of which sets a variable such as `GPU_0`."""

    def _launch_engine(self, **streams):
        home = self.home
        (home / "containers.conf").write_text(_SETTINGS.format(home=home))
        (own := home / ".config/containers").mkdir(parents=True, exist_ok=True)
        (own / "registries.conf").write_text(_REGISTRIES.format(workstation=self._site.ip))
        (home / "gpus.json").write_text(json.dumps(_CDI))
        environment = os.environ | {"HOME": str(home), "CONTAINERS_CONF": f"{home}/containers.conf"}
        # Its mounts vanish with its mount namespace, and so does all that it keeps outside its root.
        script = (
            "mount -t tmpfs run /run; mkdir -p /run/cdi /var/lib/containers; "
            f'mount -t tmpfs cache /var/lib/containers; cp {home}/gpus.json /run/cdi; exec "$@"'
        )
        podman = ["podman", f"--root={home}/podman", f"--runroot={home}/run"]
        podman += ["system", "service", "--time=0", self.docker_host]
        argv = ["unshare", "--mount", "sh", "-ec", script, "sh", *podman]
        return self.popen(argv, env=environment, cwd=home, **streams)  # conmon writes there.

    def check_health(self, container: str) -> None:
        api = self.docker.api
        api.get(f"{api.base_url}/v4.0.0/libpod/containers/{container}/healthcheck").raise_for_status()

    def _dismantle(self) -> None:
        """Its containers' cgroups are not below the host's own, so only it can clear them away."""
        try:
            with contextlib.suppress(docker.errors.DockerException, OSError):
                remove_containers(self)
        finally:
            super()._dismantle()
