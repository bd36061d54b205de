import asyncio
import math
import sys
from datetime import timedelta
from enum import Enum

import pytest

from tripwatch.core import checks

SECONDS = "give seconds above 0, such as 2.5, or a timedelta"
RATIO = "give a ratio above 0 and up to 1"


def refusal(kind, check, *arguments, **options):
    with pytest.raises(kind) as raised:
        check(*arguments, **options)
    return str(raised.value)


def test_a_duration_is_seconds_or_a_timedelta_up_to_ten_years():
    lengths = 0.5, timedelta(minutes=1), timedelta(days=3650)
    assert [checks.seconds("x", length) for length in lengths] == [0.5, 60, 315_360_000]
    assert checks.seconds("x", math.inf, endless=True) == math.inf
    for bad in (0, -1, math.nan, math.inf, timedelta(days=3651)):
        assert refusal(ValueError, checks.seconds, "x", bad).endswith(f"out of range; {SECONDS}")
    for bad in (True, "1", None):
        message = f"x={bad!r} is not a number; {SECONDS}"
        assert refusal(TypeError, checks.seconds, "x", bad) == message


def test_a_count_is_a_whole_number_from_one():
    assert checks.positive_int("x", 1) == 1
    assert refusal(ValueError, checks.positive_int, "x", 0) == "x=0 is too small; give 1 or more"
    for bad in (True, 1.0):
        assert refusal(TypeError, checks.positive_int, "x", bad).startswith(
            f"x={bad} is not a whole"
        )


def test_a_share_is_a_ratio_and_zero_only_where_allowed():
    assert (checks.ratio("x", 1), checks.ratio("x", 0, zero=True)) == (1, 0)
    for bad in (0, -1, 101, math.nan):
        assert refusal(ValueError, checks.ratio, "x", bad) == f"x={bad} is out of range; {RATIO}"
    assert refusal(ValueError, checks.ratio, "x", -1, zero=True).endswith("a ratio from 0 to 1")
    assert refusal(TypeError, checks.ratio, "x", "1") == f"x='1' is not a number; {RATIO}"


@pytest.mark.parametrize(("percent", "ratio"), [(1.5, 0.015), (50, 0.5), (100, 1)])
def test_a_percentage_is_answered_with_its_ratio(percent, ratio):
    message = refusal(ValueError, checks.ratio, "x", percent)
    assert message.endswith(f"{RATIO}, such as {ratio} for {percent}%")


def test_a_flag_is_a_bool():
    assert checks.flag("x", False) is False
    assert refusal(TypeError, checks.flag, "x", 1).startswith("x=1 is not a bool")


def test_a_function_is_callable_and_needs_no_await():
    checks.sync_function("x", len)
    assert refusal(TypeError, checks.sync_function, "x", 1).startswith("x=1 cannot be called")
    assert "never be awaited" in refusal(TypeError, checks.sync_function, "x", asyncio.sleep)


def test_a_name_is_one_printable_line_of_at_most_200_characters():
    assert checks.name("é" * 200) == "é" * 200
    too_long = refusal(ValueError, checks.name, "a" * 201)
    assert too_long.startswith(f"name='{'a' * 40}'... is too long")
    for bad in ("", "  ", "a\nb", "\x1b[2J"):
        assert refusal(ValueError, checks.name, bad).startswith(f"name={bad!r} cannot be shown")
    assert refusal(TypeError, checks.name, len).startswith(f"name={len!r} is not a string")


def test_a_member_of_a_string_enum_names_a_breaker_by_its_value():
    services = Enum("Services", {"DB": "db"}, type=str)
    assert str(checks.name(services.DB)) == "db"


def test_outside_text_is_cut_short_and_escaped():
    assert checks.printable("é\n\x1b[2J\u202e") == r"é\n\x1b[2J\u202e"
    assert checks.printable("a" * 500) == "a" * 200


@pytest.mark.parametrize("huge", [10**5000, -(10**5000)], ids=["positive", "negative"])
def test_a_huge_integer_is_refused_by_name(huge):
    with pytest.raises(ValueError, match="n is out of range"):
        checks.positive_int("n", huge)
    with pytest.raises(ValueError, match="factor is too large"):
        checks.number("factor", huge, "1 or more")


def test_the_largest_integers_that_fit_are_taken():
    assert checks.positive_int("n", sys.maxsize) == sys.maxsize
    assert checks.number("n", int(sys.float_info.max), "") == sys.float_info.max


@pytest.mark.parametrize(
    ("option", "fix"), [("probs", "did you mean probes?"), ("x", "give any of probes, trip")]
)
def test_an_unknown_option_is_refused_with_the_nearest_known_one(option, fix):
    checks.known_options(["trip"], ["probes", "trip"])
    with pytest.raises(TypeError) as refusal:
        checks.known_options(["trip", option], ["probes", "trip"])
    assert str(refusal.value) == f"there is no option {option!r}; {fix}"
