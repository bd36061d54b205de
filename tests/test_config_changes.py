"""Groups and patterns in a file, and following the file as it changes."""

import gc
import os
import sys
import traceback

import pytest

import tripwatch
from tests.support import counts, eventually, fail, run_python
from tripwatch.config import loader as loader_module
from tripwatch.config.loader import Loaded, Loader


@pytest.fixture
def path(tmp_path):
    return tmp_path / "breakers.toml"


@pytest.fixture
def follow(path):
    """Loads the file, and gives what it made with a function that saves new content and looks."""

    def follow(content, **options):
        path.write_text(content)
        loader = Loader(path, options, loaded := Loaded())
        loader.load()

        def save(content, looks=2):
            path.unlink() if content is None else path.write_text(content)
            for _ in range(looks):
                loader.poll()

        return loaded, save

    return follow


def settings(breaker, *options):
    return tuple(getattr(breaker._engine.settings, option) for option in options)


def messages(signals):
    records = [each for each in signals.logs if each["event"] == "circuit_breaker.config"]
    return [(each["log_level"], each["circuit_breaker.reason"]) for each in records]


def test_the_most_exact_pattern_wins_and_the_others_fill_in(follow):
    loaded, _ = follow("""
        [defaults]
        probes = 5
        [groups.http]
        max_size = 9
        shadow = true
        [breakers."http/api.stripe.com:443"]
        timeout = 1
        [breakers."http/*.Stripe.com:443"]
        timeout = 3
        slow_after = 2
        shadow = false
        [breakers."http/*"]
        timeout = 9
        [breakers."http/[::1]:*"]
        probes = 1
        [breakers."GET /users/*"]
    """)
    group = loaded["http"]
    assert (list(loaded), group.max_size) == (["GET /users/*", "http"], 9)
    wanted = {
        "api.stripe.com:443": (1, None, False, 5),
        "files.stripe.com:443": (3, 2, False, 5),
        "files.stripe.com.example:443": (9, None, True, 5),
        "[::1]:80": (9, None, True, 1),
        "1:80": (9, None, True, 5),
    }
    options = "timeout", "slow_after", "shadow", "probes"
    assert {key: settings(group[key], *options) for key in wanted} == wanted


def test_a_change_applies_once_two_looks_agree_and_keeps_the_state(follow, signals):
    loaded, save = follow("[breakers.a]\ntimeout = 5\ntrip = { consecutive_failures = 2 }")
    fail(breaker := loaded["a"])
    save("[breakers.a]\ntimeout = 1", looks=1)  # Half of the next file.
    save("[breakers.a]\ntimeout = 10\ntrip = { consecutive_failures = 2 }", looks=1)
    assert settings(breaker, "timeout") == (5,)
    save("[breakers.a]\ntimeout = 10\ntrip = { consecutive_failures = 2 }", looks=3)
    fail(breaker)
    assert (settings(breaker, "timeout"), breaker.state) == ((10,), "open")
    assert counts(breaker) == {"failure": 2}
    save("# A comment.\n[breakers.a]\ntimeout = '10s'\ntrip = { consecutive_failures = 2 }")
    assert messages(signals) == [("info", "[breakers.a] timeout is now 10.0")]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "there are no breakers"),
        (None, "No such file"),
        ("[breakers.a]\nprobes = 9\n[breakers.b]\nprobes = 0", "probes=0"),
        ("[breakers.a]\nprobes = 9\n[groups.b]", "between a breaker and a group"),
        ("[breakers.a]\nprobes = 9\n[breakers.b]\ntimeout = 1", "lower slow_after"),
    ],
)
def test_a_bad_file_changes_nothing_and_is_logged_once(follow, signals, content, words):
    loaded, save = follow("[breakers.a]\nprobes = 3\n[breakers.b]")
    loaded["b"].reconfigure(slow_after=2)
    save(content, looks=6)
    [(level, reason)] = messages(signals)
    assert (level, settings(loaded["a"], "probes")) == ("warning", (3,))
    assert words in reason
    save("[breakers.a]\nprobes = 4")
    assert settings(loaded["a"], "probes") == (4,)


def test_the_last_breakers_table_can_be_taken_out(follow):
    loaded, save = follow("[defaults]\nprobes = 5\n[breakers.a]\nprobes = 3")
    save("[defaults]\nprobes = 5")
    assert settings(loaded["a"], "probes") == (5,)


def test_with_no_logging_configured_a_change_is_still_printed(path):
    path.write_text("[breakers.a]\nshadow = true")
    code = f"""
        from tripwatch.config.loader import Loaded, Loader
        loader = Loader({str(path)!r}, {{}}, loaded := Loaded())
        loader.load()
        with open({str(path)!r}, "w") as file:
            file.write("[breakers.a]")
        loader.poll(), loader.poll()
    """
    assert "[breakers.a] shadow is now False" in run_python(code).stderr


def test_a_key_that_is_taken_out_returns_to_the_defaults_and_then_to_the_code(follow):
    tables = '[groups.g]\n{0}\n[breakers.a]\n{0}\n[breakers."g/x*"]\n{0}\n'
    loaded, save = follow("[defaults]\nprobes = 4\n" + tables.format("probes = 5"), probes=3)
    breakers = [loaded["a"], loaded["g"]["x"], loaded["g"]["y"]]
    breakers[0].reconfigure(max_concurrent=7)
    for content, probes in (
        ("[defaults]\nprobes = 4\n" + tables.format(""), 4),
        (tables.format(""), 3),
        (tables.format("probes = 6"), 6),
        ("[breakers.new]", 3),
    ):
        save(content)
        later = loaded["g"][f"x{len(content)}"]
        assert [settings(each, "probes") for each in (*breakers, later)] == [(probes,)] * 4
    assert (settings(breakers[0], "max_concurrent"), loaded["new"].name) == ((7,), "new")


def test_a_swapped_link_is_followed_until_the_breakers_are_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(loader_module, "POLL_EVERY", 0.01)
    for version, shadow in (("v1", "true"), ("v2", "false")):
        (tmp_path / version).mkdir()
        (tmp_path / version / "breakers.toml").write_text(f"[breakers.a]\nshadow = {shadow}")
    (tmp_path / "..data").symlink_to("v1")
    (tmp_path / "breakers.toml").symlink_to("..data/breakers.toml")
    monkeypatch.chdir(tmp_path)
    kept = [tripwatch.load("breakers.toml", watch=True)["a"]]
    monkeypatch.chdir("/")
    (tmp_path / "next").symlink_to("v2")
    os.replace(tmp_path / "next", tmp_path / "..data")
    eventually(lambda: kept[0].snapshot().mode == "normal")

    def is_watching():
        stacks = map(traceback.extract_stack, sys._current_frames().values())
        return any(frame.name == "_keep_polling" for stack in stacks for frame in stack)

    assert is_watching()
    kept.clear()
    gc.collect()
    eventually(lambda: not is_watching())


def test_a_forked_worker_follows_the_file_too(path):
    path.write_text("[breakers.a]\nshadow = true")
    run_python(
        """
        import os, pathlib, sys, time, tripwatch
        breaker = tripwatch.load(sys.argv[1], watch=True)["a"]
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        pathlib.Path(sys.argv[1]).write_text("[breakers.a]")
        deadline = time.monotonic() + 20
        while breaker.snapshot().mode == "shadow":
            assert time.monotonic() < deadline
            time.sleep(0.05)
        """,
        str(path),
    )
