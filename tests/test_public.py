"""What users' programs rely on stays."""

import re

from tests.support import surface


def test_nothing_public_goes_away_and_all_that_is_public_is_on_record():
    promised, present = set(surface.PROMISED.read_text().splitlines()), surface.lines()
    assert not sorted(promised - present), "programs that use these would break"
    assert not sorted(present - promised), "if these are to be public for good, run `make surface`"


def test_each_commands_help_has_an_example():
    lacking = [
        " ".join(words)
        for words, command in surface.commands()
        if (not hasattr(command, "list_commands") or command.invoke_without_command)
        and not re.search(f"Example: .*{' '.join(words)}", command.epilog or "")
    ]
    assert not lacking
