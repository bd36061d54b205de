import json
import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tripwatch
from tests.support import counts, fail
from tripwatch import Backoff, ConsecutiveFailures, FailureCount, FailureRate, NetFailures
from tripwatch.config import ConfigError
from tripwatch.config.durations import read_duration, write_duration


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "breakers.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return tripwatch.load(path, **options)

    return load


def test_a_table_overrides_the_defaults_which_override_the_code(load, clock):
    breakers = load(
        """
        [defaults]
        trip = { consecutive_failures = 2 }
        open_for = "1m"
        max_concurrent = 1
        [breakers.plain]
        [breakers."api.example.com"]
        open_for = 5
        max_concurrent = false
        """,
        clock=clock,
        open_for=999,
    )
    assert (
        list(breakers) == [each.name for each in breakers.values()] == ["plain", "api.example.com"]
    )
    for breaker in breakers.values():
        fail(breaker, 2)
    assert [each.snapshot().retry_after for each in breakers.values()] == [60, 5]
    assert [each._engine.settings.max_concurrent for each in breakers.values()] == [1, None]


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("trip = { net_failures = 4 }", NetFailures(4)),
        ("trip.consecutive_failures = 4", ConsecutiveFailures(4)),
        ('trip = { failure_count = 4, within = "2s" }', FailureCount(4, 2)),
        ("trip = { failure_rate = 0.5, last = 20 }", FailureRate(0.5, last=20)),
        (
            'trip = { failure_rate = 1, within = "1m", min_calls = 3 }',
            FailureRate(1, within=60, min_calls=3),
        ),
        (
            "trip.any = [{ net_failures = 9 }, { all = [{ net_failures = 2 }, "
            "{ consecutive_failures = 3 }] }]",
            NetFailures(9) | (NetFailures(2) & ConsecutiveFailures(3)),
        ),
        ('open_for = "500ms"', 0.5),
        (
            'open_for = { initial = "1s", factor = 2, limit = "1m", jitter = 0, stretch_to = 120 }',
            Backoff(1, 2, 60, 0, stretch_to=120),
        ),
        ('ramp_up = "1h 30m"', 5400),
        ('timeout = "10"', 10),
        ("slow_after = 0.25", 0.25),
        ("probe_timeout = inf", math.inf),
        ("shadow = true", True),
    ],
)
def test_each_form_means_what_the_code_would(load, line, value):
    settings = load(f"[breakers.api]\n{line}")["api"]._engine.settings
    assert getattr(settings, re.match(r"\w+", line)[0]) == value


def test_errors_are_named_by_their_import_paths(load):
    (breaker,) = load(
        '[breakers.a]\nfailure_on = "OSError"\nignore = ["json.JSONDecodeError"]'
    ).values()
    fail(breaker)
    for function, text in ((json.loads, "{"), (int, "x")):
        with pytest.raises(ValueError):
            breaker.call(function, text)
    assert counts(breaker) == {"failure": 1, "ignored": 1, "success": 1}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("timout = 5", "no key 'timout'; did you mean timeout?"),
        ("slow-after = 5", "did you mean slow_after?"),
        ("zzz = 5", "give any of trip, open_for"),
        ('timeout = "5 minutes"', "timeout='5 minutes' is not a duration; give"),
        ("timeout = -1", "timeout=-1 is not a duration"),
        ("timeout = nan", "timeout=nan is not a duration"),
        ("timeout = true", "timeout=True is not a duration"),
        ("timeout = 00:00:05", "is not a duration"),
        ("open_for = false", "open_for=False is not a duration"),
        ("trip = { failure_count = 99999999999999999999, within = 1 }", "failure_count"),
        ("probes = 0", "probes=0 is too small; give 1 or more"),
        ('shadow = "no"', "give true or false"),
        ("timeout = 1\nslow_after = 2", "lower slow_after"),
        ("trip = 5", "trip: 5 is not a rule; give a table"),
        ('trip = "NetFailures(8)"', "give a table such as { net_failures = 8 }"),
        ("trip = { net_failure = 8 }", "did you mean net_failures?"),
        ("trip = { net_failures = 0 }", "trip: net_failures=0 is too small"),
        ("trip = { failure_rate = 50, last = 20 }", "failure_rate=50 is out of range"),
        ("trip = { failure_rate = 0.5 }", "give either last=calls or within=seconds"),
        ("trip = { failure_count = 5 }", "failure_count needs within"),
        ("trip = { last = 5 }", "no rule is named"),
        ("trip = { net_failures = 5, within = 2 }", "no key 'within' for net_failures"),
        ("trip = { net_failures = 5, consecutive_failures = 2 }", "any = [...] or all = [...]"),
        ("trip.any = []", "is not a list of 1 to 20 rules"),
        ("open_for = { limt = 2 }", "open_for: there is no key 'limt'; did you mean limit?"),
        ("open_for = { initial = 5, limit = 2 }", "raise the limit"),
        ('ignore = "os.system"', "ignore: 'os.system' is not an exception class"),
        ('ignore = ["NoSuchError"]', "ignore: 'NoSuchError' cannot be imported"),
        ('store = "redis"', "tripwatch.load(path, store=...)"),
    ],
)
@pytest.mark.parametrize("table", ["[defaults]", "[breakers.api]"])
def test_a_mistake_names_the_file_the_key_and_the_fix(load, table, line, words):
    with pytest.raises(ConfigError) as caught:
        load(f"[breakers.good]\n{table}\n{line}")
    assert f"breakers.toml: {table} " in str(caught.value)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "there are no breakers"),
        ("[breaker.api]", "did you mean breakers?"),
        ("timeout = 5\n[breakers.api]", "put it under [defaults]"),
        ("[breakers]\ntimeout = 5", "not a table"),
        ("[breakers.api.example.com]\ntimeout = 5", '[breakers."api.example.com"]'),
        ("[breakers.api]\nprobes = 1\n[breakers.api.v2]", '[breakers."api.v2"]'),
        ("[breakers.api]\nshadow = True", "true and false in lower case"),
        ("[breakers.api]\ntimeout = 5s\n", "line 2, column 12) in 'timeout = 5s'"),
        ("[breakers.api]\ntimeout =\N{NO-BREAK SPACE}5\n", r"in 'timeout =\xa05'"),
        ('[breakers."a\\u001b[2J"]', r'[breakers."a\u001b[2J"] name='),
        ('[breakers."café"]'.encode("cp1252"), "save the file as UTF-8"),
        pytest.param("a" + ".a" * 20_000 + " = 1", "more than 64 dotted parts", id="dotted"),
        pytest.param("a = {" + '"a" . ' * 9_000 + "a = 1}", "64 dotted parts", id="quoted"),
        ("[groups.a]\nmax_size = 0", "[groups.a] max_size=0 is too small"),
        ("[groups.a]\n[breakers.a]", "has the name of a group"),
        ('[groups.a]\ntimeout = 1\n[breakers."a/*"]\nslow_after = 2', "lower slow_after"),
        pytest.param("a = " + "[" * 100_000, "nested too deeply", id="deep"),
        pytest.param("#" * 5_000_000, "larger than 4 MiB", id="large"),
    ],
)
def test_a_file_of_the_wrong_shape_is_explained(load, content, words):
    with pytest.raises(ConfigError, match=rf"breakers\.toml: .*{re.escape(words)}"):
        load(content)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("raise RuntimeError('not set up')", "RuntimeError: not set up"),
        ("import absent", "No module named 'absent'"),
        ("raise SystemExit(0)", "SystemExit"),
    ],
)
def test_a_module_that_fails_as_it_is_imported_is_explained(
    load, tmp_path, monkeypatch, code, cause
):
    (tmp_path / "shop_errors.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match=rf"breakers\.toml: .* ignore: .*{cause}"):
        load('[breakers.api]\nignore = "shop_errors.Gone"')


def test_a_bad_file_makes_no_breaker(load):
    class Store:
        def attach(self, engine):
            pytest.fail("a breaker was made")

    with pytest.raises(ConfigError):
        load("[breakers.good]\n[breakers.bad]\nprobes = 0", store=Store())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_files_from_windows_editors_load_the_same(load, encoding):
    text = '# Café\r\n[breakers.api]\r\ntimeout = "2s"\r\n'
    assert load(text.encode(encoding))["api"]._engine.settings.timeout == 2


@given(st.integers(1, 10**11))
def test_a_written_duration_reads_back(milliseconds):
    assert read_duration("x", write_duration(milliseconds / 1000)) == pytest.approx(
        milliseconds / 1000, rel=1e-12
    )
