"""Under --strict an unused `type: ignore` is an error, so each marks a line that is refused."""

from mypy import api

PROGRAM = """
from collections.abc import AsyncIterator, Iterator
from typing import assert_type

import tripwatch
from tripwatch import BreakerGroup, CircuitBreaker, Permit, State

breaker = CircuitBreaker("typed", slow_after=2)

@breaker
def price(sku: str, *, cents: bool = False) -> int: return 1
@breaker
async def stock(sku: str) -> float: return 1
@breaker
def rows() -> Iterator[bytes]: yield b""
@breaker
async def events() -> AsyncIterator[str]: yield ""

class Client:
    @breaker
    def get(self, key: int) -> str: return ""
    @staticmethod
    @breaker
    def parse(text: str) -> int: return 1
    @classmethod
    @breaker
    def make(cls, key: int) -> int: return 1

async def main() -> None:
    assert_type(price("a", cents=True), int)
    assert_type(await stock("a"), float)
    assert_type(rows(), Iterator[bytes])
    assert_type(events(), AsyncIterator[str])
    assert_type(Client().get(1), str)
    assert_type(breaker.call(price, "a"), int)
    assert_type(await breaker.acall(stock, "a"), float)
    assert_type(BreakerGroup("g", probes=1)["key"].state, State)
    async with breaker.guard() as permit:
        assert_type(permit, Permit)
    assert_type(price.circuit_breaker, CircuitBreaker)
    assert_type(breaker.snapshot().calls["failure"], int)
    assert_type(breaker.snapshot().calls[tripwatch.Outcome.FAILURE], int)
    assert_type((Client.parse("a"), Client().parse("a"), Client.make(1)), tuple[int, int, int])
    price(1)  # type: ignore[arg-type]
    breaker.call(price, "a", dollars=True)  # type: ignore[call-arg]
    await breaker.acall(stock, 1)  # type: ignore[arg-type]
    breaker.reconfigure(probes="2")  # type: ignore[arg-type]
    tripwatch.CircuitBraker  # type: ignore[attr-defined]
"""


def test_signatures_survive_for_type_checkers(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    options = ["--strict", "--follow-imports=silent", "--config-file="]
    report, errors, status = api.run([*options, str(tmp_path / "program.py")])
    assert status == 0, report + errors
