"""What it costs to judge one error, by its shape."""

import sqlite3
from functools import partial

import httpx

from benchmarks.table import print_table
from benchmarks.timing import cpu_times, repeat
from tripwatch import CircuitOpenError, State
from tripwatch.breaker.classify import as_test, is_failure_by_default, judge_error


def status_error(status, **headers):
    return httpx.HTTPStatusError("", request=None, response=httpx.Response(status, headers=headers))


def wrapped(error, times):
    for _ in range(times):
        error, error.__cause__ = ValueError(), error
    return error


def main():
    small = {
        "an unknown error": KeyError(),
        "a refused connection": ConnectionRefusedError(),
        "a duplicate row": sqlite3.IntegrityError(),
        "a 404": status_error(404),
        "a 429 with Retry-After": status_error(429, **{"Retry-After": "20"}),
        "a rejection that an SDK wrapped": wrapped(CircuitOpenError("b", State.OPEN, ""), 1),
        "a 404 under 5 wrappers": wrapped(status_error(404), 5),
    }
    large = {
        "a chain of 10,000 causes": wrapped(KeyError(), 10_000),
        "a group of 1,000": ExceptionGroup("", [status_error(404)] * 1_000),
        "a group of 1,000,000": ExceptionGroup("", [status_error(404)] * 1_000_000),
    }
    options = as_test("ignore", ()), is_failure_by_default, print
    times = {}
    for errors, repeats in ((small, 2_000), (large, 1)):
        batches = {
            name: repeat(partial(judge_error, error, *options)) for name, error in errors.items()
        }
        times |= cpu_times(batches, times=repeats, rounds=9)
    print_table("Judging an error", ["error", "CPU (µs)"], times.items())


if __name__ == "__main__":
    main()
