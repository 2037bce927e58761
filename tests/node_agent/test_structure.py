"""The agent stays easy to change: no folder holds too much of it, and no object ties it all together."""

import ast
from collections import Counter
from pathlib import Path

import node_agent
from tests.support.parts import parts_of

ROOT = Path(node_agent.__file__).parent
MODULES = {path.relative_to(ROOT): path.read_text() for path in ROOT.rglob("[!_]*.py")}


def test_no_folder_has_more_than_15_percent_of_the_lines():
    lines = Counter()
    for path, text in MODULES.items():
        lines[path.parts[0]] += len(text.splitlines())
    assert [folder for folder, count in lines.items() if count > 0.15 * lines.total()] == []


def test_no_object_is_shared_by_more_than_a_fifth_of_the_modules(zone):
    shared = {"Clock", "Timing", *(type(part).__name__ for part in parts_of(zone.machines["a"].agent))}
    imports = (
        n for text in MODULES.values() for n in ast.walk(ast.parse(text)) if isinstance(n, ast.ImportFrom)
    )
    users = Counter(each.name for line in imports for each in line.names if each.name in shared)
    assert {"Membership", "RecordStore", "Instances", "Peers"} <= users.keys()
    assert {name: count for name, count in users.items() if count > len(MODULES) / 5} == {}
