"""One Flower client that does nearly nothing, and the servers of Flower's two runtimes.

It changes one number, since fogorch would not send an update that equals its model.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
from flwr.client import NumPyClient, start_client
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig, start_server
from flwr.server.strategy import FedAvg
from flwr.serverapp import ServerApp

from fogorch.client import FlowerParticipant

TERMS = json.loads(os.environ["BENCH_TERMS"])
FOLDER = Path(TERMS["folder"])


class Idler(NumPyClient):
    def fit(self, parameters, config):
        parameters[0][0] += os.getpid() % 97 + 1
        return parameters, 1, {}


def participant():
    return FlowerParticipant(Idler())


def note_round(*_):
    with (FOLDER / "rounds").open("a") as file:
        print(time.time(), file=file)


def components():
    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=TERMS["clients"],
        min_available_clients=TERMS["clients"],
        initial_parameters=ndarrays_to_parameters([np.zeros(TERMS["numbers"], np.float32)]),
        evaluate_fn=note_round,
    )
    return {"strategy": strategy, "config": ServerConfig(TERMS["rounds"])}


client_app = ClientApp(client_fn=lambda context: Idler().to_client())
server_app = ServerApp(server_fn=lambda context: ServerAppComponents(**components()))

if __name__ == "__main__":
    role, address = sys.argv[1:]
    tls = tuple((FOLDER / f"{name}.pem").read_bytes() for name in ("certificate", "certificate", "key"))
    if role == "server":
        start_server(server_address=address, certificates=tls, **components())
        sys.stdin.read()  # So that its memory can still be read.
    else:
        start_client(server_address=address, client=Idler().to_client(), root_certificates=tls[0])
