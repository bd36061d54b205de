import getpass
import json
import re
import signal
import subprocess
import sys
import time

import pytest

from tests.fleet.fixtures import all_become
from tests.redis_server import RedisServer
from tests.support import eventually, fail
from tripwatch import CircuitOpenError
from tripwatch.cli import main


@pytest.fixture
def run(fleet, monkeypatch, capsys):
    monkeypatch.setenv("TRIPWATCH_REDIS_URL", fleet.redis.url)
    monkeypatch.setenv("TRIPWATCH_NAMESPACE", fleet.namespace)

    def run(*arguments, status=0):
        assert main(arguments) == status
        return "".join(capsys.readouterr())

    return run


def rows(table):
    return [re.split(r"\s{2,}", line.strip()) for line in table.splitlines()]


def reject(breaker, times):
    for _ in range(times):
        with pytest.raises(CircuitOpenError):
            breaker.call(int)


def test_status_says_since_when_how_many_the_trace_and_what_is_in_shadow(fleet, run, signals):
    breakers = fleet.join_all("aaa")
    (trial,) = fleet.join_all("a", name="trial", shadow=True)
    began = time.time()
    for breaker in [*breakers[:2], trial]:
        fail(breaker, 3)
    all_become(breakers, "open")
    for breaker in breakers:
        reject(breaker, 4)
    fail(trial, 5)
    fleet.settle()
    api, shadow = json.loads(run("status", "--json"))["circuits"]
    assert began <= api["since"] <= time.time()
    assert (api["rejected"], api["cause"]) == (12, "ConnectionError")
    trips = [span for span in signals.spans if span.name.endswith("state_change api")]
    assert int(api["trace_id"], 16) in {span.context.trace_id for span in trips}
    assert (shadow["shadow"], shadow["rejected"], shadow["would_reject"]) == (True, 0, 5)
    assert rows(run("status"))[2][:2] == ["trial", "shadow open"]

    run("reset", "api")
    all_become(breakers, "closed")
    fleet.settle()
    api, _ = json.loads(run("status", "--json"))["circuits"]
    assert (api["since"], api["rejected"], api["trace_id"]) == (None, 0, None)


def test_status_shows_what_needs_attention_first(fleet, run):
    fleet.join_all("a", name="aardvark")
    sick, _ = fleet.join_all("ab", name="lonely")
    for breaker in [sick, *fleet.join_all("ab", name="payments")]:
        fail(breaker, 3)
    reject(sick, 2)
    fleet.settle()
    heading, lonely, payments, quiet = rows(run("status"))
    assert heading == ["NAME", "STATE", "PROCESSES", "HOSTS", "SINCE", "REJECTED", "WHY"]
    assert lonely[:4] == ["lonely", "closed", "1 open, 1 closed", "2"]
    assert lonely[5:] == ["2", "open only on a; 3 consecutive failures, last: ConnectionError"]
    assert payments[:4] == ["payments", "open", "2 open", "2"]
    assert re.fullmatch(r"3 consecutive failures, last: \w+; next probe in 1\dm", payments[6])
    assert quiet == ["aardvark", "closed", "1 closed", "1"]


def test_open_close_and_reset_steer_every_process(fleet, run):
    breakers = fleet.join_all("ab")
    said = run("open", "api", "--for", "10m", "--reason", "migration")
    assert said == "api is forced open for 10m, in 2 processes\n"
    all_become(breakers, "open")
    assert f"migration (by {getpass.getuser()}@" in breakers[0].snapshot().reason
    fleet.settle()
    (circuit,) = json.loads(run("status", "--json"))["circuits"]
    assert (circuit["state"], circuit["processes"]) == ("open", {"forced_open": 2})
    assert 540 < circuit["override"]["expires_in"] <= 600
    assert "forced closed for 1h" in run("close", "api", "--by", "deploy bot")
    all_become(breakers, "closed")
    assert breakers[0].snapshot().reason == "forced closed: by deploy bot"
    run("reset", "api")
    eventually(lambda: all(each.snapshot().mode == "normal" for each in breakers))


def test_names_and_reasons_stay_text(fleet, run):
    name = "[red]a:{b} *:smile:"
    (breaker,) = fleet.join_all("a", name=name)
    run("open", name, "--reason", "[/x] \x1b[2J\n\udcff é")
    all_become([breaker], "open")
    (_, row) = rows(run("status"))
    assert row[0] == name
    assert row[-1].startswith(r"[/x] \x1b[2J\n\udcff é (by ")


def test_an_unknown_name_suggests_near_ones_and_changes_nothing(fleet, run):
    assert "check --redis and --namespace" in run("open", "payments", status=1)
    fleet.join_all("a", name="payments")
    fleet.join_all("a", name="hosts/example.com")
    assert "did you mean 'payments'?" in run("open", "paymnets", status=1)
    assert "did you mean 'payments'?" in run("open", "PAYMENTS", status=1)
    assert "did you mean 'hosts/example.com'?" in run("reset", "hosts", status=1)
    assert fleet.record("paymnets") == {}


def test_options_come_before_variables(fleet, run):
    fleet.join_all("a")
    assert "No process" in run("status", "--namespace", "other")
    assert "No process" in run("status", "--redis", f"{fleet.redis.url}/1")
    assert "use --redis URL" in run("status", "--redis", "", status=2)
    assert "namespace=''" in run("open", "api", "--namespace", "", status=2)


def test_there_is_no_default_redis(run, monkeypatch, tmp_path):
    monkeypatch.setenv("TRIPWATCH_RUN_DIR", str(tmp_path))
    monkeypatch.delenv("TRIPWATCH_REDIS_URL")
    assert "set TRIPWATCH_REDIS_URL" in run("status", status=2)


@pytest.mark.parametrize("duration", ["0", "soon", "nan", "99999d"])
def test_a_bad_duration_is_explained(run, capsys, duration):
    with pytest.raises(SystemExit):
        run("open", "api", "--for", duration)
    assert 'such as "500ms" or "10m"' in capsys.readouterr().err


def test_trouble_with_redis_is_one_line_without_the_password(run):
    with RedisServer(password="right") as server:
        url = server.url.replace("right", "hunter2")
        refused = run("status", "--redis", url, status=1)
        server.kill()
        gone = run("open", "api", "--redis", url, status=1)
    assert "check the user and the password" in refused
    assert "that the server is up" in gone
    assert "hunter2" not in refused + gone


def test_a_url_in_the_wrong_place_is_not_repeated(fleet, run, capsys):
    url = fleet.redis.url.replace("//", "//:hunter2@")
    said = run("open", url, status=1) + run("status", "--namespace", url, status=2)
    said += run("check", url, status=1)
    for arguments in (["--redis", url, "status"], ["status", url], ["open", "api", "--for", url]):
        with pytest.raises(SystemExit):
            run(*arguments)
        said += capsys.readouterr().err
        assert said.endswith("give COMMAND --redis URL\n")
    assert "hunter2" not in said


def test_a_watch_follows_changes_outlasts_redis_and_ends_at_ctrl_c(fleet, run):
    fleet.join_all("a")
    # A shell's background job starts with Ctrl-C ignored.
    code = (
        "import signal, sys, tripwatch.cli;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "tripwatch.cli.status.INTERVAL = 0.05;"
        "sys.exit(tripwatch.cli.main())"
    )
    command = [sys.executable, "-c", code, "status", "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
        try:
            watch.stdout.readline()
            run("open", "api")
            assert any('"forced_open": 1' in line for line in watch.stdout)
            fleet.redis.kill()
            assert any('"error"' in line for line in watch.stdout)
            watch.send_signal(signal.SIGINT)
            assert watch.wait(20) == 0
        finally:
            watch.kill()
