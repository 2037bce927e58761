"""Writes, enables and removes a daemon's systemd unit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import typer

from fogorch.core.daemons.settings import save_given
from fogorch.core.errors import FogorchError, InputError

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
ProtectHome=read-only
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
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
# It edits containers' hosts files, wherever Docker keeps those, and looks for devices.
ProtectSystem=full
CapabilityBoundingSet=CAP_CHOWN CAP_DAC_OVERRIDE CAP_FOWNER CAP_KILL CAP_SYS_PTRACE
CapabilityBoundingSet=CAP_NET_ADMIN CAP_NET_RAW CAP_NET_BIND_SERVICE
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
"""
_OTHERS = """\
ProtectSystem=strict
ProtectClock=yes
ProtectProc=invisible
PrivateDevices=yes
PrivateTmp=yes
CapabilityBoundingSet=CAP_DAC_READ_SEARCH CAP_NET_BIND_SERVICE
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
"""


def check_rights() -> None:
    """Before anything is made, since a cluster is joined for good."""
    if not shutil.which("systemctl"):
        raise FogorchError("this machine has no systemd; have its own init system run the command instead")
    if not os.access(UNITS, os.W_OK):
        raise FogorchError(f"cannot write to {UNITS}; run this as root")


def unit_text(daemon: str, settings: Path, data_dir: Path) -> str:
    state = data_dir.absolute()
    folder = f"ReadWritePaths={_quoted(state)}"
    if state.parent == Path("/var/lib"):
        folder = f"StateDirectory={_quoted(state.name)}\nStateDirectoryMode=0700"
    return _UNIT.format(
        daemon=daemon,
        after=" docker.service" * (daemon == "agent"),
        program=f"{_quoted(sys.executable)} -P -m fogorch {daemon}",
        settings=_quoted(settings.absolute()).replace("$", "$$"),
        folder=folder,
        own=_AGENT + _docker_settings() if daemon == "agent" else _OTHERS,
    )


def _docker_settings() -> str:
    """So that the service finds the engine that whoever installs it does."""
    host = os.environ.get("DOCKER_HOST")
    return f"Environment={_quoted(f'DOCKER_HOST={host}')}\n" if host else ""


def install(ctx: typer.Context, data_dir: Path) -> None:
    daemon, settings = str(ctx.command.name), Path(ctx.params["settings"])
    text, unit = unit_text(daemon, settings, data_dir), _unit(daemon)
    save_given(ctx, settings)
    unit.write_text(text)
    _systemctl("enable", unit.name)
    if _BOOTED.is_dir():
        _systemctl("restart", unit.name)
    state = "runs" if _BOOTED.is_dir() else "will start when systemd does"
    print(f"{unit.name} {state}, with the settings in {settings}")


def uninstall(daemon: str, data_dir: Path) -> None:
    unit = _unit(daemon)
    if not unit.exists():
        print(f"{unit.name} is not installed")
        return
    check_rights()
    _systemctl("disable", *["--now"] * _BOOTED.is_dir(), unit.name)
    unit.unlink()
    if _BOOTED.is_dir():
        _systemctl("daemon-reload")
    print(
        f"{unit.name} is removed; its settings and {data_dir} stay"
        + ", and so do its containers" * (daemon == "agent")
    )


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
