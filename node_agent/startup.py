"""From the values of `fogorch agent`'s flags to a node that runs."""

import asyncio
import logging
import os
import re
import signal
import socket
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil

from fogorch.daemon.manager import Manager, start_logging
from fogorch.errors import FogorchError, InputError
from fogorch.learning.plugins import load_plugin
from fogorch.records.backups import Backup, ask_passphrase
from fogorch.rpc.joining import JoinOptions, locked
from fogorch.security.identity import Identity, parse_labels
from fogorch.security.tokens import Token
from fogorch.spec.accelerators import Accelerator
from fogorch.spec.addresses import Address
from fogorch.spec.names import check_name
from fogorch.spec.resources import parse_size
from node_agent import flag_parsing
from node_agent.daemon import Machine, serve
from node_agent.folder import DataFolder
from node_agent.monitor.accelerators import discover, parse_accelerator
from node_agent.monitor.meter import is_physical
from node_agent.settings import TIMINGS, Settings

log = logging.getLogger(__name__)

_MAX_CPUS = 100_000
_ANY_HOST = ("0.0.0.0", "[::]")


def run(**flags: Any) -> None:
    start_logging()
    manager = Manager()
    if manager.is_managed and DataFolder(Path(flags["data_dir"])).is_enrolled:
        flags |= _while_offline(Address.parse(flags["listen"]), flags["advertise"])
    startup = Startup(**flags)
    with locked(startup.folder.path, "agent"):
        startup.enrol()
        enrolment = startup.folder.read(repair=True)
        asyncio.run(serve(startup.settings, startup.machine, startup.folder, enrolment, manager))
    manager.finish()


class Startup:
    """Making one checks the flags, and changes nothing."""

    def __init__(self, **flags: Any) -> None:
        given = self._given = SimpleNamespace(**flags)
        self.folder, self.machine = DataFolder(Path(given.data_dir)), _machine(given)
        self.settings = Settings(
            str(Address.parse(given.advertise) if given.advertise else _reachable(self.machine.listen)),
            TIMINGS[given.timing],
            flag_parsing.taint_rules(
                given.taint or [], given.taint_at, given.full_at, strict=given.strict_taints
            ),
            flag_parsing.monitoring(
                given.sample_every, given.step, given.learn_for, given.detector, given.samples_size
            ),
            flag_parsing.responses(
                given.on_anomaly or [], given.webhook, given.cool_down, given.shed_after, given.moves_per_day
            ),
            flag_parsing.learning(given.risk, given.train_below, given.round_every),
            load_plugin(given.plugin and Path(given.plugin)),
            self.machine.find_accelerators(),
            flag_parsing.certificate_life_s(given.certificate_life),
        )
        self._join_options = JoinOptions(
            check_name("node", given.name or _host_name()),
            may_rename=not given.name,
            zone=given.zone and check_name("zone", given.zone),
            labels=parse_labels(given.label or []),
        )

    def check_address(self) -> None:
        """A service would wait for a mistyped address for ever."""
        if (listen := self.machine.listen).host not in _ANY_HOST and not _is_own(listen):
            raise InputError(f"cannot listen on {listen}: this machine has no such address")

    def enrol_if_new(self) -> None:
        if not self.folder.is_enrolled:  # Or else its service may be running, and have the lock.
            start_logging()
            with locked(self.folder.path, "agent"):
                self.enrol()

    def enrol(self) -> None:
        """The caller holds the folder's lock."""
        given, folder, address = self._given, self.folder, self.settings.address
        if folder.is_enrolled:
            _warn_of_ignored(self._join_options, folder.read().credentials.identity)
            folder.point_admin_at(address)
        elif given.init + (given.join is not None) + (given.restore is not None) != 1:
            raise InputError(
                f"{folder.path} belongs to no cluster yet: "
                "give one of --init, --join TOKEN and --restore FILE"
            )
        elif given.join is not None:
            token = Token.from_text(given.join)
            _check_reachable(address, token)
            _check_free(self.machine.listen)
            folder.join_cluster(self._join_options, token)
        else:
            backup = Backup.read(Path(given.restore), ask_passphrase()) if given.restore else None
            folder.found_cluster(self._join_options, address, self.settings.certificate_life_s, backup)
            log.warning(
                "%s holds the administrator's key: move it off this machine, and name it in FOGORCH_CONFIG",
                folder.admin_config,
            )


def _while_offline(listen: Address, advertise: str) -> dict[str, str]:
    """The flags for a box that has booted without its address, and must start its own work all the same."""

    def is_online() -> bool:
        return bool(advertise or _own_hosts()) if listen.host in _ANY_HOST else _is_own(listen)

    def reload_once_online() -> None:
        while not is_online():
            time.sleep(1)
        os.kill(os.getpid(), signal.SIGHUP)

    if is_online():
        return {}
    log.warning("the address for %s is not up; until it is, this node only runs the work that it has", listen)
    threading.Thread(target=reload_once_online, daemon=True).start()
    loopback = str(Address("127.0.0.1", listen.port))
    return {
        "listen": loopback,
        "advertise": advertise or (loopback if listen.host in _ANY_HOST else str(listen)),
    }


def _is_own(address: Address) -> bool:
    try:
        _listen_on(Address(address.host, 0))
    except OSError:
        return False
    return True


def _listen_on(address: Address) -> None:
    family = socket.AF_INET6 if "[" in address.host else socket.AF_INET
    socket.create_server((address.host.strip("[]"), address.port), family=family).close()


def _own_hosts() -> list[str]:
    links = (addresses for link, addresses in psutil.net_if_addrs().items() if is_physical(link))
    return [
        address.address for addresses in links for address in addresses if address.family is socket.AF_INET
    ]


def _machine(given: SimpleNamespace) -> Machine:
    cpus, memory = given.cpus, given.memory
    if cpus is not None and not 0.001 <= cpus <= _MAX_CPUS:
        raise InputError(f"--cpus must be between 0.001 and {_MAX_CPUS}, not {cpus:g}")
    if memory and parse_size(memory) < 2**20:
        raise InputError(f"--memory {memory} is under 1 MiB; give it a unit, as in 512M or 2G")
    share = (round(1000 * (cpus or 0)), parse_size(memory or "0"))
    if any(Address.parse(address).port == 65535 for address in (given.listen, given.advertise) if address):
        raise InputError("a node cannot have the port 65535, since a signer needs the next one too")
    metrics = Address.parse(given.metrics) if given.metrics else None
    find = partial(_accelerators, given.accelerator or []) if given.runtime == "docker" else tuple
    return Machine(Address.parse(given.listen), given.runtime, *share, metrics, find)


def _accelerators(told: list[str]) -> tuple[Accelerator, ...]:
    """What the operator says of a device overrules what was found."""
    given = [device for text in told for device in parse_accelerator(text)]
    paths = {path for device in given for path in device.paths}
    found = (device for device in discover() if paths.isdisjoint(device.paths))
    return tuple({device.id: device for device in (*found, *given)}.values())


def _host_name() -> str:
    return re.sub(r"[^a-z0-9]+", "-", socket.gethostname().split(".")[0].lower())[:56].strip("-") or "node"


def _reachable(listen: Address) -> Address:
    """The address to tell others, given one that may stand for all of this machine's."""
    if listen.host not in _ANY_HOST:
        return listen
    hosts = _own_hosts()
    if len(hosts) != 1:
        found = ", ".join(hosts) or "none"
        raise InputError(
            f"say with --advertise HOST:PORT where other nodes reach this one; its addresses are: {found}"
        )
    return Address(hosts[0], listen.port)


def _check_reachable(address: str, token: Token) -> None:
    is_local_cluster = any(Address.parse(endpoint).is_loopback for endpoint in token.join_endpoints)
    if Address.parse(address).is_loopback and not is_local_cluster:
        raise InputError(f"the other nodes could not reach {address}; give --listen an address that they can")


def _check_free(listen: Address) -> None:
    """This is checked before joining, since joining takes the node's name for good."""
    try:
        _listen_on(listen)
    except OSError as error:
        raise FogorchError(f"cannot listen on {listen}: {error.strerror}") from None


def _warn_of_ignored(join_options: JoinOptions, identity: Identity) -> None:
    for flag, wished, granted in (
        ("--name", "" if join_options.may_rename else join_options.name, identity.name),
        ("--zone", join_options.zone, identity.zone),
        ("--label", join_options.labels, identity.labels),
    ):
        if wished and wished != granted:
            log.warning(
                "%s is ignored: this node was granted %s when it joined", flag, granted or "no labels"
            )
