import subprocess
import sys

import pytest

WITHOUT = "import sys; sys.modules[sys.argv.pop(1)] = None; from fogorch.cli.main import main; main()"


@pytest.mark.parametrize(
    ("extra", "library", "command"),
    [
        ("serve", "pydantic", "serve m.onnx"),
        ("plot", "matplotlib", "replay anomalies in.csv --columns a --step 1 --out out.csv --plot out.png"),
    ],
)
def test_a_command_whose_extra_is_missing_says_what_to_install(tmp_path, extra, library, command):
    argv = [sys.executable, "-c", WITHOUT, library, *command.split()]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.endswith(f"pip install '.[{extra}]'\n")) == (1, True), done.stderr
