import time
from email.utils import formatdate

import pytest
from botocore.retries.standard import ThrottledRetryableChecker

from tripwatch.adapter import is_http_failure, retry_after
from tripwatch.breaker.statuses import is_aws_throttle

NOON = "Tue, 05 Jan 1999 12:00:00 GMT"


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (" 7 ", 7),
        ("1.5", 1.5),
        ("Tue, 05 Jan 1999 12:00:30 GMT", 30),
        ("Tuesday, 05-Jan-99 12:00:30 GMT", 30),
        ("Tue Jan  5 12:00:30 1999", 30),
        ("Tue, 05 Jan 1999 11:00:00 GMT", 0),
    ],
)
def test_seconds_or_a_date_by_the_servers_clock(value, seconds):
    assert retry_after({"retry-after": value, "date": NOON}) == seconds


def test_without_the_servers_date_ours_is_used(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_000_000)
    assert retry_after({"retry-after": formatdate(1_000_040, usegmt=True), "date": "?"}) == 40


@pytest.mark.parametrize(
    "value",
    [
        *("", "-5", "nan", "inf", "1e9", "٣", "5, 6", ",", "a b c d e f"),
        "Tue, 45 Jan 1999 12:00:30 GMT",
        "Tue, 05 Jan 99999999999999999999 12:00:30 GMT",
        "Tue, 05 Jan 1999 12:00:30 +9999",
    ],
)
def test_garbage_asks_for_nothing(value):
    assert retry_after({"retry-after": value, "date": NOON}) == 0


def test_overload_and_server_errors_are_failures_but_not_implemented_is_an_answer():
    failures = [status for status in range(100, 600) if is_http_failure(status)]
    assert failures == [407, 429, 500, *range(502, 600)]


@pytest.mark.parametrize("name", ["retry-after-ms", "x-ms-retry-after-ms", "x-amz-retry-after"])
def test_milliseconds_come_before_seconds_unless_they_are_garbage(name):
    assert retry_after({name: "1500", "retry-after": "2"}) == 1.5
    assert retry_after({name: "soon", "retry-after": "2"}) == 2


def test_the_aws_throttles_are_those_that_botocore_knows():
    assert all(map(is_aws_throttle, ThrottledRetryableChecker._THROTTLED_ERROR_CODES))
    assert not any(map(is_aws_throttle, ["NoSuchKey", "ConditionalCheckFailed", None, {}]))
