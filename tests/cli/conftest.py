import sys

import pytest

from runner.cli.main import main


@pytest.fixture
def printed(tmp_path, monkeypatch, capsys):
    """Runs a command that trains nothing, in this process and in `tmp_path`.

    It returns the standard output, or the error output of a command that is expected to fail.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["runner"])
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")

    def call(*arguments, status=0):
        capsys.readouterr()
        found, output = main(list(map(str, arguments))), capsys.readouterr()
        assert found == status, output.err
        return output.err if status else output.out

    return call
