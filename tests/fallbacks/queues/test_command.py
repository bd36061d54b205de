"""`tripwatch queue`."""

import json
import socket

import pytest

from tripwatch.cli import main
from tripwatch.fallbacks import Replayed

on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.delenv("TRIPWATCH_RABBITMQ_URL", raising=False)

    def run(*arguments, status=0):
        assert main(["queue", *arguments]) == status
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def where(kind, address, queue):
    if kind == "sqlite":
        return "--sqlite", address
    return "--rabbitmq", address, "--name", queue.name


@pytest.fixture
def ids(queue, mailer, wall):
    """Three calls are set aside, and one waits."""
    receipts = mailer.defer("secret\x1b[2J", "b", "c")
    wall.advance(86_401), queue.replay(), mailer.defer("waiting")
    return [receipt.id for receipt in receipts]


def test_calls_are_listed_retried_and_discarded(run, where, ids, make_queue, make_mailer):
    *rows, total = run("list", *where).splitlines()
    assert total == "3 set aside, 1 waiting"
    assert rows[0] == f"{ids[0]}  2027-01-15T08:00:00Z  mail  too old: waited more than 86400 s"
    assert run("discard", *where, ids[0]) == "1 call discarded\n"
    assert "1 of the ids matched no" in run("retry", *where, ids[1], "mistyped", status=1)
    assert run("discard", *where, "--all") == "1 call discarded\n"
    assert run("list", *where) == "0 set aside, 2 waiting\n"
    mailer = make_mailer(queue := make_queue(max_age=float("inf")))
    assert (queue.replay(), sorted(mailer.sent)) == (Replayed(2), ["b", "waiting"])


@on_sqlite
def test_arguments_are_shown_only_on_request_and_stay_text(run, where, ids):
    assert "secret" not in run("list", *where) + run("list", *where, "--json")
    assert r'{"args": ["secret\u001b[2J"], "kwargs": {}}' in run("list", *where, "--arguments")
    listed = json.loads(run("list", *where, "--json", "--arguments", "--limit", "2"))
    assert [call["id"] for call in listed["calls"]] == ids[:2]
    assert (listed["set_aside"], listed["calls"][1]["args"]) == (3, ["b"])
    assert "2 shown" in run("list", *where, "--limit", "2")


@on_sqlite
def test_nothing_changes_without_ids_or_all(run, where, ids, queue):
    for choice in ([], ["--all", ids[0]]):
        assert "either" in run("discard", *where, *choice, status=2)
    assert queue.depth().set_aside == 3
    assert run("retry", *where, "--all") == "3 calls will be replayed\n"


def test_a_mistyped_queue_is_not_made(run, kind, address, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIPWATCH_RABBITMQ_URL", address)
    where = ["--sqlite", address] if kind == "sqlite" else ["--name", tmp_path.name]
    for _ in range(2):
        assert " no " in run("list", *where, status=1)


def test_trouble_is_one_line_without_the_password(run, tmp_path):
    (tmp_path / "text").write_text("not a database " * 20)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"amqp://me:secret@127.0.0.1:{reserved.getsockname()[1]}"
        for where, status in [
            (["--rabbitmq", url], 1),
            (["--rabbitmq", "http://me:secret@127.0.0.1"], 2),
            (["--sqlite", url], 1),
            (["--sqlite", str(tmp_path / "text")], 1),
            ([], 2),
        ]:
            (line,) = run("list", *where, status=status).splitlines()
            assert line.startswith("tripwatch: ") and "secret" not in line
