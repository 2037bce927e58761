"""Files that the commands which replay and simulate write."""

from pathlib import Path

from fogorch.errors import InputError


def check_writable(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"cannot write {path}: it is a folder, or its folder does not exist")


def as_text(cell: str) -> str:
    """Escapes a cell of a CSV file, so that no spreadsheet takes it for a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
