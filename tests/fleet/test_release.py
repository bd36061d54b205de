"""A fleet in the middle of an upgrade: the first release's own code beside today's."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fleet.member import members
from tests.support import eventually, require

RELEASE = "a3b9b30"


@pytest.fixture
def release(tmp_path):
    command = [require("git"), "archive", RELEASE, "src"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this is not a git checkout that has commit {RELEASE}")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    return tmp_path / "src"


def test_old_and_new_processes_and_commands_share_trips_and_overrides(release, redis_server):
    def tripwatch(source, *arguments):
        environment = os.environ | ({"PYTHONPATH": str(source)} if source else {})
        command = [sys.executable, "-m", "tripwatch", *arguments, "--redis", redis_server.url]
        return subprocess.run(command, env=environment, capture_output=True, check=True).stdout

    def all_become(state):
        eventually(lambda: {each.ask("state") for each in old + new} == {state})

    def processes(source):
        circuits = json.loads(tripwatch(source, "status", "--json"))["circuits"]
        return [each["processes"] for each in circuits]

    with (
        members(redis_server.url, "ab", source=release, open_for=600) as old,
        members(redis_server.url, "cd", open_for=600) as new,
    ):
        assert old[0].ask("source").startswith(str(release))
        assert not new[0].ask("source").startswith(str(release))
        for failing, source in ((old, None), (new, release)):
            for member in failing:
                member.ask("break_down")
            all_become("open")
            eventually(lambda source=source: processes(source) == [{"open": 4}])
            for member in failing:
                member.ask("recover")
            tripwatch(source, "reset", "api")
            all_become("closed")
            tripwatch(source, "open", "api")
            all_become("open")
            tripwatch(source, "reset", "api")
            all_become("closed")
