import dataclasses
import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2
from hypothesis import given
from hypothesis import strategies as st

import fogorch.core
import fogorch.learning
from controller.estimator.releases import Standing
from controller.estimator.rounds import Sighting
from controller.federations.mail import Postmark
from controller.federations.tenure import Tenure
from controller.registry.shelves import Upload
from fogorch.core import wire
from fogorch.core.errors import InputError, ProtocolError
from fogorch.core.members import Rumor
from fogorch.core.stack import Argv, Service
from node_agent.cluster.locker import Docket
from node_agent.cluster.voter import Pledge
from node_agent.control.door import Enrolment
from node_agent.execute.holdings import Allocation, Holding
from node_agent.execute.images import Fallbacks, PulledImage
from node_agent.execute.marks import Mark
from node_agent.execute.restraints import Restraint
from node_agent.execute.storage import Storage
from tests.support.calls import CALLS

ROOT = Path(__file__).parents[3]
COMPILED = (ROOT / "fogorch/core/wire.binpb").read_bytes()
FILES = descriptor_pb2.FileDescriptorSet.FromString(COMPILED).file


def records():
    stored = (Holding, Allocation, Docket, Pledge, Mark, Enrolment, Restraint, Standing, Sighting)
    found = {
        kind.__name__: kind for kind in (*stored, Storage, PulledImage, Fallbacks, Upload, Tenure, Postmark)
    }
    for package in (fogorch.core, fogorch.learning):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            found |= vars(importlib.import_module(module.name))
    return found


def test_the_compiled_contract_is_that_of_the_proto_files(tmp_path):
    sources = sorted(path.relative_to(ROOT) for path in ROOT.glob("protos/fogorch/v1/*.proto"))
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I", "protos", "-o", tmp_path / "out"]
    subprocess.run([*protoc, *sources], cwd=ROOT, check=True)
    assert (tmp_path / "out").read_bytes() == COMPILED, "run `make protos`"


@pytest.mark.parametrize("message", [m for file in FILES for m in file.message_type], ids=lambda m: m.name)
def test_each_message_has_a_record_with_the_same_fields(message):
    fields = dataclasses.fields(records()[message.name])
    assert {field.name for field in fields} == {field.name for field in message.field}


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
