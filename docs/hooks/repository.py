"""Lets the manual link to files outside `docs/`, so that one link works in a clone and in the built site.

A linked file is copied into the site as text, and the Markdown files in `PAGES` become pages. A link to
something that does not exist is left as it is, so that MkDocs reports it.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.plugins import get_plugin_logger
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
PAGES = {"CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md", "README.md": "index.md"}
LINK = re.compile(r"\[([^][]*)\]\((?!\w+:)([^)#]+)(#[^)]*)?\)")
MERMAID = ROOT / ".venv/mermaid.min.js"


def on_config(config):
    """The theme fetches Mermaid from a CDN unless the page has loaded it already."""
    if MERMAID.exists():
        config.extra_javascript.append(f"assets/{MERMAID.name}")
    else:
        get_plugin_logger("repository").info("diagrams will need a CDN; `make docs` bundles Mermaid")


def on_files(files, config):
    if MERMAID.exists():
        files.append(File.generated(config, f"assets/{MERMAID.name}", abs_src_path=str(MERMAID)))
    for name, uri in PAGES.items():
        if uri not in files.src_uris:
            files.append(File.generated(config, uri, abs_src_path=str(ROOT / name)))
    for page in files.documentation_pages():
        for link in LINK.finditer(page.content_string):
            target = _target(page, link)
            if (ROOT / target).is_file() and _uri(target) not in files.src_uris:
                files.append(File.generated(config, _uri(target), abs_src_path=str(ROOT / target)))


def on_page_markdown(markdown, page, **_):
    def relink(link):
        target = _target(page.file, link)
        if not (ROOT / target).exists():
            return link[0]
        if (ROOT / target).is_dir():
            return link[1]  # A site has no listings of folders.
        path = posixpath.relpath(_uri(target), posixpath.dirname(page.file.src_uri) or ".")
        return f"[{link[1]}]({path}{link[3] or ''})"

    return LINK.sub(relink, markdown)


def _target(page, link):
    """The path that a link means, from the root of the repository."""
    return posixpath.relpath(Path(page.abs_src_path).parent / link[2], ROOT)


def _uri(target):
    if target.startswith("docs/"):
        return target.removeprefix("docs/")
    return PAGES.get(target, f"repository/{target.lstrip('.')}.txt")
