import time
from email.utils import formatdate

import pytest

from tripwatch.http.retry_after import retry_after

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
    assert retry_after({"Retry-After": value, "Date": NOON}) == seconds


def test_without_the_servers_date_ours_is_used(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_000_000)
    assert retry_after({"Retry-After": formatdate(1_000_040, usegmt=True), "Date": "?"}) == 40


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
    assert retry_after({"Retry-After": value, "Date": NOON}) == 0
