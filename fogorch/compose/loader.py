"""Makes one model of many documents: `include`, then `extends`, then each document over those before it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from fogorch.compose.document import charge_copy, load_documents
from fogorch.compose.envfiles import default_env_files, with_env_files
from fogorch.compose.node import Node
from fogorch.compose.schema import PROJECT, SERVICE
from fogorch.compose.shapes import Scope
from fogorch.compose.source import MAX_DEPTH, Budgets, Place, named_file, quote
from fogorch.spec.names import suggestion

_INCLUDED = ("services", "networks", "volumes", "secrets", "configs", "models")
_NO_DOWNLOADS = "; only files on this machine can be named"


def load_files(paths: Sequence[Path], budgets: Budgets) -> list[Node]:
    """A file that is all comments, as an override often is, counts as one empty document."""
    documents: list[Node] = []
    for path in paths:
        found = load_documents(path, budgets) or [Node({}, Place(str(path)))]
        budgets.files.spend(len(found), Place(str(path)))
        documents += found
    return documents


def merge_documents(documents: Sequence[Node], scope: Scope, including: tuple[Path, ...] = ()) -> Node:
    """`including` are the files that led here."""
    model = documents[0].with_value({})
    for document in documents:
        own = PROJECT.expand(scope.variables.interpolate(document), scope, "")
        for entry in own["include"].items():
            included = _include(entry, scope, (*including, Path(document.place.file).resolve()))
            own = PROJECT.merge(included, own)
        model = PROJECT.merge(model, _with_extends(own.without("include"), scope))
    return model


def _include(entry: Node, scope: Scope, including: tuple[Path, ...]) -> Node:
    if not entry["path"].items():
        raise entry.error("an item of 'include' needs a 'path'")
    paths = [_compose_file(item) for item in entry["path"].items()]
    for path in paths:
        if path.resolve() in including:
            cycle = [*including[including.index(path.resolve()) :], path]
            raise entry.error(f"files include each other in a cycle: {' -> '.join(p.name for p in cycle)}")
    if len(including) > MAX_DEPTH:
        raise entry.error(f"'include' is nested more than {MAX_DEPTH} deep")
    folder = Path(entry["project_directory"].text("") or paths[0].absolute().parent)
    env_files = [named_file(item.text(), item.place) for item in entry["env_file"].items()]
    inner = Scope(folder, with_env_files(scope.variables, env_files or default_env_files(folder)))
    model = with_build_contexts(
        merge_documents(load_files(paths, inner.variables.budgets), inner, including), folder
    )
    return model.with_value({key: model[key] for key in _INCLUDED if model[key]})


def _compose_file(node: Node) -> Path:
    return named_file(node.text(), node.place, _NO_DOWNLOADS if ":" in node.text() else "")


def with_build_contexts(model: Node, folder: Path) -> Node:
    built = {
        name: service.with_keys(build=service["build"].with_keys(context=str(folder)))
        for name, service in model["services"].mapping().items()
        if service["build"] and not service["build"]["context"]
    }
    return model.with_keys(services=model["services"].with_keys(**built)) if built else model


def _with_extends(document: Node, scope: Scope) -> Node:
    budgets = scope.variables.budgets

    @cache
    def services_in(path: Path) -> Mapping[str, Node]:
        return scope.variables.interpolate(load_files([path], budgets)[0])["services"].mapping()

    def extended(service: Node, file: Path | None, chain: tuple[tuple[Path | None, str], ...]) -> Node:
        """`file` is the one that has the service, unless that is the document itself."""
        extends = service["extends"]
        if not extends:
            return service
        name = extends["service"].text()
        file = _compose_file(extends["file"]) if extends["file"].value else file
        if (file, name) in chain:
            cycle = " -> ".join(name for _, name in (*chain[chain.index((file, name)) :], (file, name)))
            raise extends.error(f"services extend each other in a cycle: {cycle}")
        if len(chain) > MAX_DEPTH:
            raise extends.error(f"'extends' is nested more than {MAX_DEPTH} deep")
        services = services_in(file) if file else document["services"].mapping()
        if name not in services:
            raise extends.error(
                f"{file or 'this file'} has no service {quote(name)}{suggestion(name, services)}"
            )
        base = services[name]
        if file:
            base = SERVICE.expand(base, replace(scope, folder=file.absolute().parent), f"services.{name}.")
        charge_copy(base, budgets, extends.place)
        return SERVICE.merge(extended(base, file, (*chain, (file, name))), service.without("extends"))

    services = document["services"]
    changes = {name: extended(each, None, ((None, name),)) for name, each in services.mapping().items()}
    return document.with_keys(services=services.with_keys(**changes)) if changes else document
