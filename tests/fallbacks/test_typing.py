"""Under --strict an unused `type: ignore` is an error, so each marks a line that is refused."""

from mypy import api

PROGRAM = """
from typing import assert_type

from tripwatch import CircuitBreaker, fallback
from tripwatch.fallbacks import Default, Defer, LastGood, Receipt, SQLiteQueue

breaker, queue = CircuitBreaker("typed"), SQLiteQueue("calls.db", max_age=60)

def spare(error: Exception, sku: str) -> str: return ""
async def later(error: Exception, sku: str) -> bytes: return b""
def deaf(sku: str) -> str: return ""

@fallback(LastGood(shared=True))
@breaker
def cached(sku: str) -> int: return 1
@fallback(LastGood(shared=True), Default(None))
@breaker
async def price(sku: str) -> int: return 1
@fallback(spare, on=OSError)
def named(sku: str) -> int: return 1
@fallback(later)
async def awaited(sku: str) -> int: return 1
@fallback(spare, later, Defer(queue))
@breaker
async def send(sku: str) -> None: ...

shared = fallback(Default(0.5))

class Client:
    @shared
    @breaker
    def get(self, key: int) -> str: return ""

async def main() -> None:
    assert_type(cached("a"), int)
    assert_type(await price("a"), int | None)
    assert_type(named(sku="a"), int | str)
    assert_type(await awaited("a"), int | bytes)
    assert_type(await send("a"), str | bytes | Receipt | None)
    assert_type(Client().get(1), str | float)
    cached(1)  # type: ignore[arg-type]
    fallback(deaf)  # type: ignore[arg-type]
    SQLiteQueue("calls.db", max_size="1")  # type: ignore[arg-type]
"""


def test_a_decorated_function_returns_its_own_type_or_a_handlers(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    options = ["--strict", "--follow-imports=silent", "--config-file="]
    report, errors, status = api.run([*options, str(tmp_path / "program.py")])
    assert status == 0, report + errors
