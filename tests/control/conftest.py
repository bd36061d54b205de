from contextlib import ExitStack

import pytest

from tests.control.program import Program
from tests.fleet.fixtures import redis_server  # noqa: F401
from tripwatch.cli import main


@pytest.fixture(autouse=True)
def run_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIPWATCH_RUN_DIR", str(tmp_path / "run"))
    monkeypatch.delenv("TRIPWATCH_REDIS_URL", raising=False)
    return tmp_path / "run"


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda *args, **variables: stack.enter_context(Program(*args, **variables))


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        assert main(arguments) == status, capsys.readouterr()
        return "".join(capsys.readouterr())

    return run
