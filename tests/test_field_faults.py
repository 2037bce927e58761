import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs/how-it-works"


def test_each_row_of_the_manual_names_tests_and_all_of_them_exist():
    _, *rows = re.findall(r"^\| .*\| (.*) \|$", (DOCS / "field-faults.md").read_text(), re.MULTILINE)
    assert rows
    for link in (link for row in rows for link in row.split("<br>")):
        named = re.fullmatch(r"\[`(test_\w+)`\]\((.+)\)", link)
        assert named, link
        assert f"\ndef {named[1]}(" in (DOCS / named[2]).read_text(), link
