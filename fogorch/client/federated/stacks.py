"""A federation's participants as a stack."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fogorch.errors import InputError
from fogorch.security.config import Config
from fogorch.security.identity import Role, check_labels
from fogorch.spec.resources import parse_size


@dataclass(frozen=True, slots=True)
class FleetParticipants:
    """`count` containers of `image`, each on a node of its own that has the `labels` and room to spare.

    The image needs fogorch, and the participant that `run` names as `MODULE:NAME` or `FILE.py:NAME`. All use
    the key in the file `credentials`. `volumes` are as in a Compose file, and bring in each node's data.
    """

    image: str
    run: str
    credentials: str | os.PathLike[str]
    count: int = 1
    labels: Mapping[str, str] = field(default_factory=dict)
    cpus: float = 0
    memory: str = ""
    volumes: Sequence[str] = ()
    train_below: float = 50
    python: str = "python"

    @property
    def user(self) -> str:
        identity = Config.read(Path(self.credentials)).credentials.identity
        if identity.role is not Role.PARTICIPANT:
            raise InputError(
                f"{self.credentials} holds the key of the {identity.role} {identity.name}, which is too much "
                "for a box that may be stolen; have one made with `fogorch user add NAME --role participant`"
            )
        return identity.name

    def compose(self, federation: str, stack: str) -> dict[str, Any]:
        check_labels(self.labels)
        wishes = {
            "cpus": str(self.cpus) if self.cpus else "",
            "memory": self.memory and parse_size(self.memory),
        }
        join = ["federation", "join", federation, "--run", self.run, "--train-below", f"{self.train_below:g}"]
        service = {
            "image": self.image,
            "entrypoint": [self.python, "-m", "fogorch", *join],
            "environment": {"FOGORCH_CONFIG": "/run/secrets/key", "FOGORCH_NODE": "", "FOGORCH_ZONE": ""},
            "secrets": ["key"],
            "volumes": list(self.volumes),
            "restart": "on-failure",
            "cpu_shares": 2,
            "deploy": {
                "replicas": self.count,
                "placement": {
                    "constraints": [f"node.labels.{key} == {value}" for key, value in self.labels.items()],
                    "max_replicas_per_node": 1,
                },
                "resources": {"reservations": {axis: amount for axis, amount in wishes.items() if amount}},
            },
        }
        key = {"file": str(Path(self.credentials).absolute())}
        return {"name": stack, "services": {"learner": service}, "secrets": {"key": key}}
