from textwrap import dedent

import pytest

from fogorch.compose import ComposeError, read_compose


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "shop").mkdir()
    return tmp_path / "shop"


@pytest.fixture
def write(folder):
    """Writes each text under its path from the project's folder."""

    def write(files):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    return write


@pytest.fixture
def read(folder):
    """Reads text or bytes as `shop/compose.yaml`, in an environment of only the given variables."""

    def read(content, name=None, **environ):
        data = dedent(content).lstrip("\n").encode() if isinstance(content, str) else content
        (folder / "compose.yaml").write_bytes(data)
        return read_compose(folder / "compose.yaml", name=name, environ=environ)

    return read


@pytest.fixture
def read_web(read):
    """Reads a file whose one service has these keys, on line 4."""

    def read_web(keys, **environ):
        return read(f"services:\n  web:\n    image: nginx\n    {keys}\nvolumes: {{data: }}\n", **environ)

    return read_web


@pytest.fixture
def web(read_web):
    return lambda keys, **environ: read_web(keys, **environ).stack.groups[0].services[0]


@pytest.fixture
def refusal(read):
    """The line and the cause of a file's error, as `LINE: cause`."""

    def refusal(content, **environ):
        with pytest.raises(ComposeError) as caught:
            read(content, **environ)
        error = caught.value
        assert str(error) == f"{error.file}:{error.line}: {error.cause}"
        return f"{error.line}: {error.cause}"

    return refusal
