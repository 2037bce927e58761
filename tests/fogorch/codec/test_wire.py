import dataclasses
import importlib
import subprocess
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2
from hypothesis import given
from hypothesis import strategies as st

from fogorch.codec import wire
from fogorch.errors import InputError, ProtocolError
from fogorch.records.members import Rumor
from fogorch.spec.stack import Argv, Service
from tests.support.calls import CALLS

ROOT = Path(__file__).parents[3]
COMPILED = (ROOT / "fogorch/codec/wire.binpb").read_bytes()
FILES = descriptor_pb2.FileDescriptorSet.FromString(COMPILED).file


@cache
def records():
    """The dataclasses that can be sent or stored, by name."""
    for package in ("controller.service", "node_agent.agent", "fogorch.client"):
        importlib.import_module(package)
    modules = [
        m for name, m in sys.modules.items() if name.startswith(("fogorch.", "controller.", "node_agent."))
    ]
    kinds = {each for m in modules for each in vars(m).values() if isinstance(each, type)}
    found = defaultdict(list)
    for kind in filter(dataclasses.is_dataclass, kinds):
        found[kind.__name__].append({field.name for field in dataclasses.fields(kind)})
    return found


def test_the_compiled_contract_is_that_of_the_proto_files(tmp_path):
    sources = sorted(path.relative_to(ROOT) for path in ROOT.glob("protos/fogorch/v1/*.proto"))
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I", "protos", "-o", tmp_path / "out"]
    subprocess.run([*protoc, *sources], cwd=ROOT, check=True)
    assert (tmp_path / "out").read_bytes() == COMPILED, "run `make protos`"


@pytest.mark.parametrize("message", [m for file in FILES for m in file.message_type], ids=lambda m: m.name)
def test_each_message_has_a_record_with_the_same_fields(message):
    assert {field.name for field in message.field} in records()[message.name]


def test_the_calls_are_those_of_the_contract():
    declared = {
        (service.name, method.name, method.input_type.split(".")[-1], method.output_type.split(".")[-1])
        for file in FILES
        for service in file.service
        for method in service.method
    }
    assert declared == {(c.service, c.name, c.argument.__name__, c.reply.__name__) for c in CALLS}


@given(st.none() | st.builds(Argv, st.lists(st.text()).map(tuple)), st.dictionaries(st.text(), st.text()))
def test_a_record_comes_back_equal_and_its_bytes_do_not_depend_on_order(command, environment):
    service = Service("web", command=command, environment=environment)
    assert wire.decode(Service, wire.encode(service)) == service
    backwards = dataclasses.replace(service, environment=dict(reversed(environment.items())))
    assert wire.encode(backwards) == wire.encode(service)


@given(st.sampled_from(CALLS), st.binary(max_size=40))
def test_any_bytes_give_a_record_or_a_protocol_error(call, data):
    for kind in (call.argument, call.reply):
        try:
            record = wire.decode(kind, data)
        except ProtocolError:
            continue
        assert wire.decode(kind, wire.encode(record)) == record


def test_a_field_from_a_later_release_is_skipped():
    assert wire.decode(Rumor, wire.encode(Rumor("a", 3)) + b"\xf8\x06\x01") == Rumor("a", 3)


def test_a_value_that_the_wire_cannot_hold_is_bad_input():
    with pytest.raises(InputError, match="cannot be sent"):
        wire.encode(Rumor("a", -1))
