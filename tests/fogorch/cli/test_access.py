"""Every call against every role, and calls that are too large, malformed or too many. All over real TLS."""

import time
from collections import Counter
from contextlib import contextmanager
from itertools import product

import grpc
import pytest

from fogorch.codec import wire
from fogorch.rpc import calls, channels, server
from fogorch.rpc.messages import Nothing
from fogorch.security.identity import ANY_NODE, ANY_SIGNER, Identity, Role, new_key, server_name
from fogorch.spec.addresses import Address
from node_agent.folder import DataFolder
from tests.support.calls import CALLS
from tests.support.cluster import local_cluster
from tests.support.fleet import eventually

Code = grpc.StatusCode
NONSENSE = b"\xff\xff\xff"
"""A call that is let in fails on it before it does anything."""

BY_SERVICE = {
    "Peer": "node",
    "Gateway": "node",
    "Fleet": "node far-node",
    "Tunnel": "node far-node",
    "Rounds": "node far-node",
    "Listener": "sdn",
    "Member": "admin provider viewer participant node far-node controller sdn",
    "Zone": "",
    "Door": "",
}
FOR_USERS = {
    "admin": "FindCertificates CutOff Dump Restore DownloadChunks Choose",
    "admin viewer": "ReadTopology ListLearners ListReleases",
    "admin provider": "Submit LookUp Find Preview GatherBids FindKeepers Resolve Attach Upload "
    "UploadChunks FindBlob UploadKeys FindKeys Commit EditModel DeleteModel "
    "Create Amend Start Cancel Dissolve Expel Annotate Rebalance",
    "admin provider viewer": "ListNodes ListTasks ListEvents ListUsage ListDeeds ListAccounts Explain Advise "
    "PlanMoves",
    "admin provider participant": "Enter Leave ReadLineage Post ReadMail Work Consult Bring Pool",
    "admin provider participant node far-node": "Take Hand",
    "admin provider viewer participant": "ListContacts Direct ListModels AwaitPromotion LocateModel "
    "ListFederations Borrow Relay",
    "admin provider viewer participant node far-node": "Download",
    "node far-node": "Muster",
}
AT_CONTROLLER = ("Rounds", "Releases", "Registry", "Federations", "Training")
IDENTITIES = {role.value: Identity(role, "someone") for role in Role}
IDENTITIES["far-node"] = Identity(Role.NODE, "someone", "elsewhere")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A signer, and a controller."""
    with local_cluster(tmp_path_factory.mktemp("access"), "a") as (cluster, user):
        cluster.start_controller("cloud", "--join", user.ask("token", "--controller")["token"])
        eventually(lambda: "is listening" in (cluster.folder / "cloud.log").read_text(), "the controller")
        yield cluster


@contextmanager
def dialled(cluster, who, where="node"):
    """With a key of its own. `who` is None for a caller with no certificate."""
    authority = DataFolder(cluster.folder / "a").read().authority
    address, name = {
        "node": (cluster.addresses["a"], ANY_NODE),
        "join": (str(Address.parse(cluster.addresses["a"]).join_endpoint), ANY_SIGNER),
        "controller": (cluster.controllers["cloud"], server_name("cloud")),
    }[where]
    tls = channels.join_tls(authority.certificate)
    if who:
        tls = channels.mutual_tls(authority.issue(IDENTITIES[who], new_key(), time.time()))
    with grpc.secure_channel(address, tls, channels.channel_options(name)) as channel:
        yield channel


def outcome(channel, call, data=NONSENSE):
    try:
        if call in (calls.TUNNEL, calls.CONSOLE):
            list(channel.stream_stream(call.path)(iter([data]), timeout=30))
        else:
            channel.unary_unary(call.path)(data, timeout=30)
    except grpc.RpcError as failure:
        return failure.code()
    return Code.OK


def allowed(call):
    if call.service in BY_SERVICE:
        return BY_SERVICE[call.service].split()
    (roles,) = (roles for roles, names in FOR_USERS.items() if call.name in names.split())
    return roles.split()


@pytest.mark.parametrize("who", [*IDENTITIES, None])
def test_each_call_is_let_in_for_its_roles_alone(cluster, who):
    with dialled(cluster, who) as node, dialled(cluster, who, "controller") as controller:
        found = {c: outcome(controller if c.service in AT_CONTROLLER else node, c) for c in CALLS}
    assert {call.path for call, code in found.items() if code is Code.INVALID_ARGUMENT} == {
        call.path for call in CALLS if who in allowed(call)
    }
    refusals = {Code.PERMISSION_DENIED, Code.UNIMPLEMENTED} if who else {Code.UNAVAILABLE}
    assert set(found.values()) - {Code.INVALID_ARGUMENT} == refusals


def test_the_join_endpoint_answers_its_own_calls_and_no_others(cluster):
    with dialled(cluster, None, "join") as join_endpoint:
        known = [call.name for call in CALLS if outcome(join_endpoint, call) is not Code.UNIMPLEMENTED]
    assert known == ["Join", "Announce", "Renew"]


@pytest.mark.parametrize(("who", "where"), [*product(["admin", "node"], ["node", "controller"])])
def test_an_empty_argument_crashes_no_handler(cluster, who, where):
    with dialled(cluster, who, where) as channel:
        found = {call.name: outcome(channel, call, b"") for call in CALLS if who in allowed(call)}
    assert [name for name, code in found.items() if code in (Code.UNKNOWN, Code.DEADLINE_EXCEEDED)] == []


def test_a_message_that_is_too_large_is_refused(cluster):
    with dialled(cluster, "admin") as node, dialled(cluster, None, "join") as join_endpoint:
        assert outcome(node, calls.SUBMIT, bytes(channels.MAX_ARGUMENT_BYTES + 1)) is Code.RESOURCE_EXHAUSTED
        assert outcome(join_endpoint, calls.JOIN, bytes(100_000)) is Code.RESOURCE_EXHAUSTED
        assert outcome(node, calls.LIST_NODES, b"") is Code.OK


@pytest.mark.parametrize(
    ("who", "where", "call", "rate"),
    [("viewer", "node", calls.LIST_CONTACTS, server.USER_RATE), (None, "join", calls.JOIN, server.JOIN_RATE)],
)
def test_a_user_who_calls_too_often_is_refused_and_others_are_not(cluster, who, where, call, rate):
    codes = Counter()
    with dialled(cluster, who, where) as flood, dialled(cluster, "viewer") as other:
        method = flood.unary_unary(call.path)
        while not codes[Code.RESOURCE_EXHAUSTED] and codes.total() < 50 * rate.burst:
            codes.update(sent.code() for sent in [method.future(wire.encode(Nothing())) for _ in range(50)])
        assert codes[Code.RESOURCE_EXHAUSTED]
        assert outcome(other, calls.LIST_NODES, b"") is Code.OK
