"""Who can reach a process, and what it does with nonsense. All on folders that the test makes."""

import os
import shutil
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.control.program import Scrape
from tests.support import eventually, free_port
from tripwatch import enable_control

SHOP = "enable_control('shop'); prices = make()"
NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


@pytest.fixture
def public_folder():
    """pytest's own folders are private already, which would prove nothing."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o1777)
        yield Path(name)


@needs_root
def test_another_user_can_neither_read_nor_steer(start, run, public_folder, monkeypatch):
    monkeypatch.setenv("TRIPWATCH_RUN_DIR", str(public_folder))
    public_folder.chmod(0o755)
    worker = start(f"os.umask(0); {SHOP}")
    run("close", "prices")
    [path] = public_folder.glob("*/*.sock")
    other = start(f"""
        import socket, tripwatch.cli
        tripwatch.cli.main(["reset", "nothing"])  # Loads its modules while it can read them.
        os.setuid({NOBODY})

        def is_refused(attempt):
            try:
                attempt()
            except PermissionError:
                return True
    """)
    assert other.get(f"os.listdir({str(public_folder)!r})")
    for attempt in (
        f"socket.socket(socket.AF_UNIX).connect({str(path)!r})",
        f"os.listdir({str(path.parent)!r})",
        f"open({str(path.with_name('overrides.json'))!r})",
        f"open({str(path.with_name('overrides.json'))!r}, 'w')",
    ):
        assert other.get(f"is_refused(lambda: {attempt})"), attempt
    assert other.get("tripwatch.cli.main(['open', 'prices'])") == 1
    assert "belongs to user 0" in other.stderr
    assert worker.get("prices.state") == "closed"


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda folder: folder.chmod(0o770), "others can write to"),
        pytest.param(
            lambda folder: os.chown(folder, NOBODY, NOBODY), "belongs to user", marks=needs_root
        ),
    ],
)
def test_a_folder_that_is_not_private_is_refused(start, run, run_folder, spoil, complaint):
    run_folder.mkdir()
    spoil(run_folder)
    worker = start(f"{SHOP}; enable_control('shop'); fork()")
    assert worker.get("prices.call(int)") == 0
    assert worker.stderr.count(complaint) == 1
    assert not list(run_folder.iterdir())
    assert complaint in run("status", status=1)


def test_with_no_usable_folder_every_worker_starts_and_the_port_shows_the_first(start, run_folder):
    run_folder.touch()
    port = free_port()
    code = f"setup_telemetry('shop', prometheus_port={port}); prices = make(); call(prices, 3)"
    for worker in start(code), start(code):
        assert worker.stderr.count("local commands cannot reach this process") == 1
    assert Scrape(port).total("calls_total") == 3


def test_garbage_changes_nothing(start, run, run_folder):
    worker = start(SHOP)
    [path] = run_folder.glob("*/*.sock")
    path.with_name("overrides.json").write_text('{"prices": {"action": "open"}}')
    junk = [b"", b"\xff\x00\n", b"[]\n", b"[" * 4000 + b"\n", b"x" * 10**6, b'{"ask": {}}\n']
    junk += [b'{"ask": "open", "name": "prices"}\n', b'{"ask": "overrides"}\n']
    junk += [b'{"ask": "save 127.0.0.1-1"}\n', b"\x80\x04N."]
    with pytest.MonkeyPatch.context() as patch, socket.socket(socket.AF_UNIX) as silent:
        patch.chdir(path.parent)
        silent.connect(path.name)
        for each in junk:
            with socket.socket(socket.AF_UNIX) as client, suppress(ConnectionError):
                client.connect(path.name)
                client.sendall(each)
                client.shutdown(socket.SHUT_WR)
                assert client.recv(100) == b"{}\n"
        assert "1 closed" in run("status")
    assert worker.get("prices.snapshot().mode") == "normal"
    assert worker.stderr == ""


def test_a_long_path_works_and_a_cleared_folder_is_made_again(start, run, tmp_path, monkeypatch):
    folder = tmp_path / ("long" * 40)
    monkeypatch.setenv("TRIPWATCH_RUN_DIR", str(folder))
    port = free_port()
    worker = start(f"setup_telemetry('shop', prometheus_port={port}); prices = make()")
    worker.do("call(prices, 2)")
    assert Scrape(port).total("calls_total") == 2
    shutil.rmtree(folder)
    eventually(lambda: list(folder.glob("*/*.sock")))
    assert "in 1 process" in run("open", "prices")
    assert Scrape(port).total("calls_total") == 2
    worker.end()
    assert not list(folder.glob("*/*.sock"))


@needs_root
def test_workers_that_drop_root_after_the_fork_are_still_shown(start, public_folder):
    port = free_port()
    master = start(
        "from tripwatch.export import prometheus; prometheus.CHILD_DELAY = 0\n"
        f"setup_telemetry('shop', prometheus_port={port}); prices = make()",
        TRIPWATCH_RUN_DIR="",
        TMPDIR=str(public_folder),
    )
    Scrape(port)  # Loads its modules while it can read them.
    for _ in range(2):
        master.do(f"fork(lambda: os.setuid({NOBODY}) or call(prices, 5))")
    eventually(lambda: len(list(public_folder.glob(f"tripwatch-{NOBODY}/*/*/*.json"))) == 2)
    eventually(lambda: all(Scrape(port).total("calls_total") == 10 for _ in range(10)))


def test_a_bad_name_is_refused():
    with pytest.raises(ValueError, match="service_name=''"):
        enable_control("")
