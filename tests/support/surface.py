"""Lists all that is public, a line for each thing. `make surface` adds new lines to `tests/public.txt`."""

import ast
import dataclasses
import inspect
import re
import sys
from enum import Enum
from importlib import import_module, resources
from pathlib import Path
from unittest import mock

import typer
from google.protobuf import descriptor_pb2

import fogorch.client
from fogorch.cli.root import app
from fogorch.codec.tags import TAGS
from fogorch.learning import plugins
from fogorch.records.node_view import NodeView
from fogorch.serving.server import Options, serving
from fogorch.serving.twin.server import serving_twin
from fogorch.spec.stack import Group, Service
from node_agent.store.tables import Table

PROMISED = Path(__file__).parents[1] / "public.txt"

INTERNAL = re.compile(
    r"python (Participant\(|\w+\.(check_author|needs_aggregator|shape_of|is_built_in|in_words)\b"
    r"|(ModelInfo\.last_number|Port\.clashes_with|Score\.rank)\b"
    r"|(Federation\.ring|FleetParticipants\.(user|compose)|ModelVersion\.blob|RevokedError\.of)\b"
    r"|(Topology\.(key|version)|ZoneRound\.model|ComposeFile\.(blobs|bundles|stack))\b)"
    r"|variable FOGORCH_PROCESS$"
)
"""What fogorch itself needs beside public things, and does not promise."""

GIVEN_TO_PLUGINS = {
    ("site", NodeView): "capacity reserved used facts copies images_present",
    ("group", Group): "name replicas services",
    ("service", Service): "name image radar reservations limits",
}


def lines():
    found = (*_python(), *_flags(), *_variables(), *_for_plugins(), *_routes(), *_wire(), *_stored())
    return {line for line in found if not INTERNAL.match(line)}


def commands(command=None, words=("fogorch",)):
    """Each with the words that call it."""
    command = command or typer.main.get_command(app)
    yield words, command
    for name in command.list_commands(None) if hasattr(command, "list_commands") else ():
        yield from commands(command.get_command(None, name), (*words, name))


def _python():
    for name in fogorch.client.__all__:
        thing = getattr(fogorch.client, name)
        yield f"python {name}"
        if inspect.isfunction(thing):
            yield from _parameters(name, thing)
        if not inspect.isclass(thing):
            continue
        members = {*vars(thing), *getattr(thing, "_fields", ())}
        members |= {f.name for f in dataclasses.fields(thing)} if dataclasses.is_dataclass(thing) else set()
        for member in (member for member in members if not member.startswith("_")):
            value = getattr(thing, member, None)
            yield f"python {name}.{member}" + (f" = {value.value}" if isinstance(value, Enum) else "")
            if inspect.isfunction(value) or inspect.ismethod(value):
                yield from _parameters(f"{name}.{member}", value)
        if name.endswith("Participant") or name in ("Definition", "FleetParticipants", "Quota", "Round"):
            yield from _parameters(name, thing)


def _parameters(name, function):
    """One that has a default keeps it, and one that has a position keeps that."""
    found = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(found):
        place = "" if each.kind is each.KEYWORD_ONLY else f"{position}:"
        word = "" if each.kind is each.POSITIONAL_ONLY else each.name
        yield f"python {name}({place}{word}{'' if each.default is each.empty else '='})"


def _flags():
    for words, command in commands():
        yield f"command {' '.join(words)}"
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for position, each in enumerate(arguments):
            marks = ("" if each.nargs == 1 else "...") + ("" if each.required else "=")
            yield f"command {' '.join(words)} ({position}{marks})"
        for parameter in (each for each in command.params if each.param_type_name == "option"):
            variables = [f"${parameter.envvar}"] if parameter.envvar else []
            for flag in (*parameter.opts, *parameter.secondary_opts, *variables):
                yield f"command {' '.join(words)} {flag}"
        yield from (f"command {' '.join(words)} --json .{key}" for key in _own_keys(command))


def _own_keys(command):
    """Those that it writes itself. The rest of what it prints are the fields of the client's classes."""
    nodes = ast.walk(ast.parse(inspect.getsource(command.callback))) if command.callback else ()
    for call in (n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) == "print_json"):
        for table in (node for node in ast.walk(call) if isinstance(node, ast.Dict)):
            yield from (key.value for key in table.keys if isinstance(key, ast.Constant))


def _variables():
    for package in ("fogorch", "node_agent", "controller", "sdn", "sim"):
        for path in (PROMISED.parents[1] / package).rglob("*.py"):
            yield from (f"variable {name}" for name in re.findall(r'"(FOGORCH_\w+)"', path.read_text()))


def _for_plugins():
    yield from (f"plugin {hook}" for hook in plugins.HOOKS)
    for (word, kind), names in GIVEN_TO_PLUGINS.items():
        present = {*vars(kind), *(field.name for field in dataclasses.fields(kind))}
        yield from (f"plugin {word}.{name}" for name in names.split() if name in present)


def _routes():
    with mock.patch("fogorch.serving.server.ModelUpdater"):
        servers = {
            "serve": serving(None, Options(Path(), "m"), None),
            "twin": serving_twin("", [], 1, "", None),
        }
        for name, running in servers.items():
            with running as routes:
                for path, methods in routes.openapi()["paths"].items():
                    for method, operation in methods.items():
                        yield (route := f"route {name} {method.upper()} {path}")
                        asked = operation.get("parameters", ())
                        yield from (f"{route}?{each['name']}" for each in asked if each["in"] == "query")


def _wire():
    compiled = resources.files("fogorch.codec").joinpath("wire.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        yield from _definitions("", file.message_type, file.enum_type)
        for service in file.service:
            for call in service.method:
                types = f"{_short(call.input_type)} -> {_short(call.output_type)}"
                yield f"wire {service.name}/{call.name} {types}"


def tables():
    """Those of a node's state, by name."""
    for package in ("fogorch.client", "controller.service", "node_agent.agent"):
        import_module(package)
    modules = [module for name, module in sys.modules.items() if name.startswith("node_agent.")]
    values = [value for module in modules for value in vars(module).values()]
    values += [each for value in values if type(value) is tuple for each in value]
    return {table.name: table for table in values if isinstance(table, Table)}


def _stored():
    """Each tag and each table, with the message that it holds."""
    yield from (f"table {name} {table.kind.__name__}" for name, table in tables().items())
    yield from (f"tag {tag} {kind.__name__}" for kind, tag in TAGS.items())


def _definitions(prefix, messages, enums):
    for enum in enums:
        yield from (f"wire {prefix}{enum.name}.{each.name} = {each.number}" for each in enum.value)
    for message in messages:
        yield from _definitions(f"{prefix}{message.name}.", message.nested_type, message.enum_type)
        for field in message.field:
            kind = _short(field.type_name) or field.Type.Name(field.type).removeprefix("TYPE_").lower()
            many = "[]" if field.label == field.LABEL_REPEATED else ""
            yield f"wire {prefix}{message.name}.{field.name} = {field.number} {kind}{many}"


def _short(name):
    return name.removeprefix(".fogorch.v1.")


if __name__ == "__main__":
    PROMISED.write_text(
        "".join(f"{line}\n" for line in sorted({*PROMISED.read_text().splitlines(), *lines()}))
    )
