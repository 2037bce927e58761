"""Gives each of our readers damaged input, under a cap on time and memory.

A reader may answer or raise a `FogorchError`. Anything else is a fault, and so is passing a cap.
"""

import argparse
import base64
import json
import re
import resource
import shlex
import signal
import sys
import tempfile
import time
import traceback
import warnings
import zlib
from collections import Counter
from dataclasses import is_dataclass
from pathlib import Path
from random import Random

from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor

from fogorch.client import FogorchError, read_compose
from fogorch.codec import wire
from fogorch.security.tokens import Token
from fogorch.serving.twin.mappings import read_mappings
from sdn.graphml import read_graphml
from sim.replay.traces import read_trace
from sim.scenario.plan import draw_plan
from sim.scenario.reader import read_scenario, shipped

CAP_S, CAP_BYTES = 10, 3 * 2**30
ROOT = Path(__file__).parents[1]
WORD = re.compile(rb"[\w./%+-]+")
ODD = [
    *shlex.split(
        "0 -1 1e999 -1e999 1e-320 nan .inf .nan 0x10 1_0 99999 4294967296 0.0000001 100% 1e9% 0s 0ms"
    ),
    *shlex.split("999999999w 1e30G ~ null true [] {} [[]] {a:b} *a &a !!binary <<: ${ ${A:? $$ ../.. / ² ٣"),
    *('""', "'", "\0", '"\\ud800"', '"\\0"', "0000-00-00 00:00", "9999-12-31T23:59-23:59"),
    *("9" * 5000, "[" * 3000, "a" * 70000),
]
VALUES = {
    FieldDescriptor.TYPE_BOOL: (True,),
    FieldDescriptor.TYPE_BYTES: (b"", b"x", bytes(64)),
    FieldDescriptor.TYPE_DOUBLE: (0.0, -1.0, 0.5, 1e308, 1e-320, float("nan"), float("inf")),
    FieldDescriptor.TYPE_STRING: (
        *shlex.split("'' a default a/b 10.0.0.1:7400 {} [ ../x \0"),
        *('{"a": 1e999}', "0" * 16, "0" * 128),
    ),
}

TRACE = "time,cpu_cores,memory_bytes,requested_cpu_cores\n" + "".join(
    f"2026-01-31 {hour:02}:05,0.{hour},{hour}000000,2\n" for hour in range(24)
)
GRAPH = """<graphml><key id="a" for="node" attr.name="addresses" attr.type="string"/>
<key id="d" for="edge" attr.name="delay_ms" attr.type="double"><default>1</default></key>
<key id="y" for="node" attr.name="Latitude" attr.type="double"/><graph edgedefault="undirected">
<node id="one"><data key="a">10.1.0.0/16</data><data key="y">48.1</data></node>
<node id="two"/><edge source="one" target="two"><data key="d">4</data></edge></graph></graphml>"""
MAPPINGS = (
    "mappings:\n- topic: a/+\n  provider: '{2}'\n  service: s\n  resources: {r: {type: int, from: a.0}}\n"
)


class TooSlowError(BaseException):
    pass


def damaged(text: bytes, rng: Random) -> bytes:
    for _ in range(rng.choice((1, 1, 2, 4))):
        words, lines, dice = list(WORD.finditer(text)), text.splitlines(keepends=True), rng.random()
        if not words:
            break
        if dice < 0.75:
            word, new = rng.choice(words), rng.choice(ODD).encode() if dice < 0.55 else rng.choice(words)[0]
            text = text[: word.start()] + new + text[word.end() :]
        elif dice < 0.9:
            at = rng.randrange(len(lines))
            text = b"".join([*lines[:at], *rng.choices(lines, k=rng.choice((0, 1, 3))), *lines[at + 1 :]])
        else:
            at = rng.randrange(len(text))
            text = text[:at] + rng.randbytes(rng.randrange(3)) + text[at + rng.choice((1, 9, 999)) :]
    return text


def fill(message, rng: Random, depth: int = 0):
    """Well-formed, so that it gets past protobuf to our own checks."""

    def value(field):
        if field.enum_type:
            return rng.randrange(len(field.enum_type.values) + 1)
        return rng.choice(VALUES.get(field.type, (0, 1, 2, 7, 255, 65536, 2**31 - 1)))

    for field in (field for field in message.DESCRIPTOR.fields if rng.random() < 0.6 and depth < 5):
        inner, kind = getattr(message, field.name), field.message_type
        if kind and kind.GetOptions().map_entry:
            key, entry = kind.fields
            if entry.message_type:
                fill(inner[value(key)], rng, depth + 1)
            else:
                inner[value(key)] = value(entry)
        elif kind:
            fill(inner.add() if field.is_repeated else inner, rng, depth + 1)
        elif field.is_repeated:
            inner.append(value(field))
        else:
            setattr(message, field.name, value(field))
    return message


def records() -> list[type]:
    """Every class that mirrors a message."""
    import controller.service  # noqa: F401
    import node_agent.agent  # noqa: F401

    modules = [
        module for name, module in sys.modules.items() if re.match("fogorch|node_agent|controller", name)
    ]
    kinds = {kind for m in modules for kind in vars(m).values() if isinstance(kind, type)}
    found = []
    for kind in sorted(filter(is_dataclass, kinds), key=repr):
        try:
            fields = wire.pool().FindMessageTypeByName(f"{wire.PACKAGE}.{kind.__name__}").fields_by_name
        except KeyError:
            continue
        if set(fields) == set(kind.__dataclass_fields__):
            found.append(kind)
    return found


def message_of(kind: type, rng: Random) -> bytes:
    descriptor = wire.pool().FindMessageTypeByName(f"{wire.PACKAGE}.{kind.__name__}")
    return fill(message_factory.GetMessageClass(descriptor)(), rng).SerializeToString()


def readers(folder: Path, compose_files: Path) -> dict:
    """Each makes an input, and returns it with the way to read it."""

    def from_file(name, samples, read):
        def case(rng):
            (path := folder / name).write_bytes(data := damaged(rng.choice(samples), rng))
            return data, lambda: read(path)

        return case

    def message(rng):
        data = message_of(kind := rng.choice(kinds), rng)
        return kind.__name__.encode() + b" " + data, lambda: wire.encode(wire.decode(kind, data))

    def token(rng):
        data = message_of(Token, rng)
        text = b"fog1-" + base64.urlsafe_b64encode(data + zlib.crc32(data).to_bytes(4))
        text = damaged(text, rng) if rng.random() < 0.3 else text
        return text, lambda: Token.from_text(text.decode(errors="replace"))

    kinds = records()
    stacks = [
        p.read_bytes()
        for top in (ROOT / "examples", compose_files)
        for p in sorted(top.rglob("*compose*.y*ml"))
    ]
    scenarios = [path.read_bytes() for path in shipped().values()]
    return {
        "compose": from_file("compose.yaml", stacks, lambda path: read_compose(path, name="s", environ={})),
        "scenario": from_file("scenario.yaml", scenarios, lambda path: draw_plan(read_scenario(path))),
        "trace": from_file("trace.csv", [TRACE.encode()], lambda path: read_trace(path, "t")),
        "graphml": from_file("graph.graphml", [GRAPH.encode()], read_graphml),
        "mappings": from_file("mappings.yaml", [MAPPINGS.encode()], read_mappings),
        "token": token,
        "wire": message,
    }


def give_up(*_) -> None:
    raise TooSlowError


def fuzz(name: str, case, seeds: range) -> dict:
    outcomes, slowest_s, seen = Counter(), 0.0, set()
    for seed in seeds:
        (data, read), began_at = case(Random(seed)), time.process_time()
        signal.setitimer(signal.ITIMER_PROF, CAP_S)
        try:
            read()
            outcomes["read"] += 1
        except FogorchError:
            outcomes["refused"] += 1
        except (Exception, TooSlowError) as error:  # noqa: BLE001
            outcomes["faults"] += 1
            *_, frame = (f for f in traceback.extract_tb(error.__traceback__) if str(ROOT) in f.filename)
            if (place := f"{frame.filename}:{frame.lineno}") not in seen:
                seen.add(place)
                (kept := Path(tempfile.gettempdir(), f"fuzz-{name}-{seed}")).write_bytes(data)
                print(f"{kept}: {error!r:.100} at {place}", flush=True)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        slowest_s = max(slowest_s, time.process_time() - began_at)
    return {"faults": 0, **outcomes, "slowest_s": round(slowest_s, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=5000, help="for each reader")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--readers", nargs="+")
    parser.add_argument("--compose-files", type=Path, default=Path("../shared/data/compose"))
    options, figures = parser.parse_args(), {"simulated": False}
    resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
    signal.signal(signal.SIGPROF, give_up)
    warnings.simplefilter("error", RuntimeWarning)
    with tempfile.TemporaryDirectory() as folder:
        for name, case in readers(Path(folder), options.compose_files).items():
            if name in (options.readers or [name]):
                figures[name] = fuzz(name, case, range(options.first, options.first + options.cases))
    print(json.dumps(figures | {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000}))


if __name__ == "__main__":
    main()
