"""Writes the generated parts of the manual from the commands and the Compose schema. Run `make reference`."""

import inspect
from pathlib import Path

from fogorch.compose import extension, options, schema, values
from fogorch.compose.shapes import EXTENSION, ListOf, MapOf, Record
from tests.support import surface

FOLDER = Path(__file__).parents[2] / "docs/reference"
MARKER = "<!-- `make reference` writes the rest of this page from the code. -->\n"

VALUES = {
    values.FLAG.rewrite: "true or false",
    values.WHOLE.rewrite: "whole number",
    values.COUNT.rewrite: "whole number",
    values.CPUS.rewrite: "number of cores",
    values.SIZE.rewrite: "size",
    schema._MEMORY.rewrite: "size",
    values.DURATION.rewrite: "duration",
    values.MODE.rewrite: "file mode",
    values.PATH.rewrite: "path",
    values.ANY_AS_TEXT.rewrite: "text",
    values.NUMBER_AS_TEXT.rewrite: "text or number",
    values.TEXT.rewrite: "text",
}
PASSED_TO_ENGINE = {
    "services.*": options.SERVICE_OPTIONS,
    "services.*.networks.*": options.ATTACHMENT_OPTIONS,
    **{f"services.*.volumes.{kind}": options.MOUNT_OPTIONS for kind in ("bind", "tmpfs", "volume")},
    "networks.*": options.NETWORK_OPTIONS,
    "volumes.*": options.VOLUME_OPTIONS,
}
WITHOUT_EFFECT = {
    **{path: f"Ignored: {why}." for path, why in options._IGNORED.items()},
    **{f"services.*.{path}": f"Refused: {why}." for path, why in options.REFUSED_IN_SERVICES.items()},
}


def pages():
    """Each page as it should be: what was written by hand above the marker, and then the generated part."""
    for name, lines in (("commands.md", _commands()), ("compose-keys.md", _keys())):
        by_hand = (FOLDER / name).read_text().partition(MARKER)[0]
        yield FOLDER / name, by_hand + MARKER + "".join(f"{line}\n" for line in lines)


def _table(heading, rows):
    if rows:
        yield ""
        for row in (heading, ["---"] * len(heading), *rows):
            yield "| " + " | ".join(row) + " |"


def _commands():
    for words, command in surface.commands():
        yield f"\n{'##' if len(words) < 3 else '###'} {' '.join(words)}\n"
        yield inspect.cleandoc(command.help)
        if command.epilog:
            yield f"\n```sh\n{command.epilog.removeprefix('Example: ')}\n```"
        rows = [(_usage(each), _default(each), _help(each)) for each in command.params]
        yield from _table(("Argument or flag", "Default", "Meaning"), rows)


def _usage(parameter):
    value = parameter.metavar or parameter.name.upper().removesuffix("_")
    if parameter.param_type_name == "argument":
        return _code(value)
    if parameter.is_flag:
        return ", ".join(map(_code, (*parameter.opts, *parameter.secondary_opts)))
    value = "|".join(getattr(parameter.type, "choices", ())) or value
    return ", ".join(_code(f"{flag} {value}") for flag in parameter.opts)


def _default(parameter):
    default = parameter.default() if callable(parameter.default) else parameter.default
    if parameter.required:
        return "Required"
    if isinstance(default, bool):
        return "On" if default else "Off"
    return "" if default in (None, "", []) else _code(str(getattr(default, "value", default)))


def _help(parameter):
    variable = f" Also read from `{parameter.envvar}`." if parameter.envvar else ""
    return ((parameter.help or "") + variable).strip().replace("|", "&#124;").replace("<", "&lt;")


def _code(text):
    """A bar would end the cell, and GitHub and MkDocs do not agree on how to escape one in backticks."""
    return f"<code>{text.replace('|', '&#124;')}</code>" if "|" in text else f"`{text}`"


def _keys():
    heading, sections = ("Key", "Value", "Effect"), schema.PROJECT.keys
    named = {key: shape.item for key, shape in sections.items() if isinstance(shape, MapOf)}
    yield "\n### At the top level"
    yield from _table(heading, list(_rows(Record({k: sections[k] for k in sections.keys() - named}), "")))
    for section, record in named.items():
        yield f"\n### In each of `{section}`"
        yield from _table(heading, list(_rows(record, f"{section}.*.")))


def _rows(record, section, prefix=""):
    for key, shape in sorted(record.keys.items()):
        name, parent = prefix + key, (section + prefix).removesuffix(".")
        if key == EXTENSION:
            yield from (
                (f"`{name}.{each}`", "", "")
                for each in (extension._KEYS if section else extension.STACK_KEYS)
            )
        if key.startswith("x-"):
            continue
        is_passed = key in PASSED_TO_ENGINE.get(parent, "").split()
        effect = WITHOUT_EFFECT.get(section + name, "Passed to the engine." if is_passed else "")
        yield f"`{name}`", _value(shape) + (" (required)" if key in record.required.split() else ""), effect
        inner = getattr(shape, "item", shape)
        if isinstance(inner, Record) and section + name not in WITHOUT_EFFECT:
            yield from _rows(inner, section, f"{name}.*." if isinstance(shape, MapOf) else f"{name}.")


def _value(shape):
    if isinstance(shape, ListOf):
        return "list"
    if isinstance(shape, MapOf | Record):
        return "mapping"
    read = shape.rewrite and inspect.getclosurevars(shape.rewrite).nonlocals.get("read")
    accepted = inspect.getclosurevars(read).nonlocals if read else {}
    if "words" in accepted:
        return ", ".join(map(_code, accepted["words"]))
    return VALUES.get(shape.rewrite, "whole number" if "least" in accepted else "single value")


if __name__ == "__main__":
    for path, text in list(pages()):
        path.write_text(text)
