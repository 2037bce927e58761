"""Compose files for stories: written to a folder, and read as a user's would be."""

import textwrap

from fogorch.client import read_compose


def compose_file(folder, text, name="shop", files=None):
    for path, content in {"compose.yaml": textwrap.dedent(text), **(files or {})}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(content)
    return read_compose(folder, name=name, environ={})
