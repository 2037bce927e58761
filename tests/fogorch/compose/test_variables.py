import pytest

from fogorch.compose import ComposeError


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ("$SET/${SET}s", "v/vs"),
        ("$$SET $$$SET $ $1 $", "$SET $v $ $1 $"),
        ("${SET:-d} ${EMPTY:-d} ${UNSET:-d}", "v d d"),
        ("${SET-d} ${EMPTY-d} ${UNSET-d}", "v  d"),
        ("${SET:+r} ${EMPTY:+r} ${UNSET:+r}", "r  "),
        ("${SET+r} ${EMPTY+r} ${UNSET+r}", "r r "),
        ("${SET:?no} ${EMPTY?no}", "v "),
        ("${UNSET:-${EMPTY:-${SET}}}", "v"),
        ("${SET:-${UNSET:?unused}}", "v"),
        ("${UNSET:-{a}}b} ${SET:-{a}b}", "{a}b} v"),
        ("$DOLLAR", "$SET"),
    ],
)
def test_variables_are_interpolated_as_in_compose(read_web, written, text):
    compose = read_web(f"command: ['{written}']", SET="v", EMPTY="", DOLLAR="$SET")
    assert compose.stack.groups[0].services[0].command.words == (text,)
    assert compose.warnings == ()


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("${EMPTY:?ask Ada}", "the variable EMPTY needs a value: ask Ada"),
        ("${UNSET?}", "the variable UNSET needs a value"),
        ("${A", "'${' is never closed"),
        ("${A/b/c}", "write a variable as"),
        ("${}", "write a variable as"),
        pytest.param("${A:-" * 2000 + "}" * 2000, "variables are nested more than 32 deep", id="deep"),
    ],
)
def test_bad_interpolation_is_refused_with_its_cause(refusal, written, cause):
    assert refusal(f"services:\n  web:\n    image: '{written}'", EMPTY="").startswith(f"3: {cause}")


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_dotenv_fills_in_what_the_environment_lacks(web, folder, start, newline):
    lines = ["A=file", "# note", "export B=$A-1 # note", "C='$A'", r'D="${B}\$A', 'end"', "REAL=file", "E"]
    (folder / ".env").write_bytes((start + newline.join(lines)).encode())
    assert web("environment: [A, B, C, D, E, REAL]", REAL="real").environment == {
        "A": "file",
        "B": "file-1",
        "C": "$A",
        "D": "file-1$A\nend",
        "REAL": "real",
    }


def test_a_folder_named_dotenv_is_passed_over(web, folder):
    (folder / ".env").mkdir()
    assert web("").image == "nginx"


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        (b"A=1\n\n\nB='secret\n", 4, "not NAME=value"),
        (b"A=1\nB=secr\xe9t\n", 2, "not UTF-8"),
        (b"A=secret\n" + b"A=$A$A$A$A$A$A$A$A$A$A\n" * 30, 7, "more than 1,000,000 characters"),
    ],
    ids=["quote", "latin-1", "expansion"],
)
def test_a_bad_dotenv_is_named_without_its_values(web, folder, content, line, cause):
    (folder / ".env").write_bytes(content)
    with pytest.raises(ComposeError, match=cause) as caught:
        web("")
    assert (caught.value.file, caught.value.line) == (str(folder / ".env"), line)
    assert "secr" not in caught.value.cause


def test_a_dollar_in_a_password_is_warned_of_without_the_rest(read_web, write):
    write({"db.env": "# note\nPASSWORD=open$sesame\n"})
    (warning,) = read_web("env_file: db.env").warnings
    assert "db.env:2: a variable on this line is not set" in warning
    assert "sesame" not in warning


@pytest.mark.parametrize("entry", ["db.env", "[{path: db.env, format: raw}]"])
def test_an_env_file_saved_on_windows_reads_the_same(web, write, entry):
    write({"db.env": "\ufeffA=1\r\n\r\nB=2\r\n"})
    assert web(f"env_file: {entry}").environment == {"A": "1", "B": "2"}
