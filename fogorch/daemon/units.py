"""Writes, enables and removes a daemon's systemd unit."""

import os
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import typer

from fogorch.daemon.settings import save_given
from fogorch.errors import FogorchError, InputError

UNITS = Path("/etc/systemd/system")

_BOOTED = Path("/run/systemd/system")
_UNIT = """\
# Written by `fogorch {daemon} install`, which overwrites it. Use `systemctl edit` for your own changes.
[Unit]
Description=fogorch {daemon}
# It does not wait for the network: a box that boots without one must still start its own work.
After=network.target{after}
StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={program} --settings {settings}
ExecReload={program} check --settings {settings}
ExecReload=/bin/kill -HUP $MAINPID
Restart=always
RestartSec=2
TimeoutStartSec=300
WatchdogSec=120
SyslogIdentifier=fogorch-{daemon}
{folder}
NoNewPrivileges=yes
LockPersonality=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelTunables=yes
ProtectControlGroups=yes
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM
{own}
[Install]
WantedBy=multi-user.target
"""
_AGENT = """\
# Plain processes and the watchdogs of fenced containers must outlive the agent.
KillMode=process
OOMPolicy=continue
LimitNOFILE=16384
# Naming the user sets HOME, which Docker's credential helpers need.
User=root
CapabilityBoundingSet=CAP_CHOWN CAP_DAC_OVERRIDE CAP_FOWNER CAP_KILL CAP_SYS_PTRACE
CapabilityBoundingSet=CAP_NET_ADMIN CAP_NET_RAW CAP_NET_BIND_SERVICE
# nvidia-smi makes the GPU's device files, and watchdogs exempt themselves from the OOM killer.
CapabilityBoundingSet=CAP_MKNOD CAP_SYS_RESOURCE
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
"""
_BESIDE_DOCKER = """\
# When memory runs out, it is the agent that moves work away. Plain processes would inherit this.
OOMScoreAdjust=-500
"""
# With Docker nothing is hidden or read-only. The agent looks for devices and for the sources of mounts, and
# edits containers' hosts files wherever the engine keeps those, which may be under /home or /usr/local.
_PLAIN_PROCESSES = """\
ProtectSystem=full
ProtectHome=read-only
ProtectKernelModules=yes
"""
_OTHERS = """\
ProtectSystem=strict
ProtectHome=read-only
ProtectKernelModules=yes
ProtectClock=yes
ProtectProc=invisible
PrivateDevices=yes
PrivateTmp=yes
CapabilityBoundingSet=CAP_DAC_READ_SEARCH CAP_NET_BIND_SERVICE
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
"""


def check_rights() -> None:
    """Call this before joining a cluster, which cannot be undone."""
    if not shutil.which("systemctl"):
        raise FogorchError("this machine has no systemd; have its own init system run the command instead")
    if not os.access(UNITS, os.W_OK):
        raise FogorchError(f"cannot write to {UNITS}; run this as root")


def unit_text(daemon: str, settings: Path, data_dir: Path, runtime: str) -> str:
    state = data_dir.absolute()
    folder = f"ReadWritePaths={_quoted(state)}"
    if state.parent == Path("/var/lib"):
        folder = f"StateDirectory={_quoted(state.name)}\nStateDirectoryMode=0700"
    own = _OTHERS
    if daemon == "agent":
        own = _AGENT + (_BESIDE_DOCKER + _docker_settings() if runtime == "docker" else _PLAIN_PROCESSES)
    return _UNIT.format(
        daemon=daemon,
        after=" docker.service" if daemon == "agent" else "",
        program=f"{_quoted(sys.executable)} -P -m fogorch {daemon}",
        settings=_quoted(settings.absolute()).replace("$", "$$"),
        folder=folder,
        own=own,
    )


def environment_of(daemon: str) -> dict[str, str]:
    """The environment variables that `install` has put in the daemon's unit."""
    lines = _unit(daemon).read_text().splitlines() if _unit(daemon).exists() else []
    values = (line.removeprefix("Environment=") for line in lines if line.startswith("Environment="))
    return dict(
        word.replace("%%", "%").partition("=")[::2] for value in values for word in shlex.split(value)
    )


def _docker_settings() -> str:
    """So that the service has the engine and the logins of whoever installs it, and keeps them next time."""
    known = {**environment_of("agent"), **os.environ}
    names = (name for name in ("DOCKER_HOST", "DOCKER_CONFIG") if known.get(name))
    return "".join(f"Environment={_quoted(f'{name}={known[name]}')}\n" for name in names)


def install(ctx: typer.Context, data_dir: Path) -> None:
    daemon, settings = str(ctx.command.name), Path(ctx.params["settings"])
    text, unit = unit_text(daemon, settings, data_dir, ctx.params.get("runtime", "")), _unit(daemon)
    save_given(ctx, settings)
    unit.write_text(text)
    _systemctl("enable", unit.name)
    if _BOOTED.is_dir():
        _systemctl("restart", unit.name)
    state = "runs" if _BOOTED.is_dir() else "will start when systemd does"
    print(f"{unit.name} {state}, with the settings in {settings}")


def uninstall(daemon: str, data_dir: Path) -> None:
    print(f"{remove(daemon)}; its settings and {data_dir} stay")


def remove(daemon: str) -> str:
    """Stops it and deletes its unit. Returns what to tell the user."""
    unit = _unit(daemon)
    if not unit.exists():
        return f"{unit.name} is not installed"
    check_rights()
    _systemctl("disable", *(["--now"] if _BOOTED.is_dir() else []), unit.name)
    if _BOOTED.is_dir():
        with suppress(FogorchError):  # Unless it had failed, systemd has forgotten it already.
            _systemctl("reset-failed", unit.name)
    unit.unlink()
    if _BOOTED.is_dir():
        _systemctl("daemon-reload")
    return f"{unit.name} is removed"


def _unit(daemon: str) -> Path:
    return UNITS / f"fogorch-{daemon}.service"


def _quoted(path: str | Path) -> str:
    if not str(path).isprintable():
        raise InputError(f"a unit cannot name {str(path)!r}; choose a plainer path")
    return '"' + str(path).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def _systemctl(*words: str) -> None:
    done = subprocess.run(["systemctl", *words], capture_output=True, text=True, check=False)
    if done.returncode:
        raise FogorchError(f"`systemctl {' '.join(words)}` failed: {' '.join(done.stderr.split())}")
