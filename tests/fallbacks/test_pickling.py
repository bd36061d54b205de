import copy
import pickle

import cloudpickle
import pytest

from tests.support import run_python
from tripwatch import CircuitBreaker, fallback
from tripwatch.fallbacks import Default, Defer, LastGood, SQLiteQueue


def test_another_process_gets_the_handlers_and_an_empty_cache():
    breaker = CircuitBreaker("prices")

    def listed(error, sku):
        if sku != "listed":
            raise error
        return "list price"

    @fallback(LastGood(shared=True), listed, Default([]))
    @breaker
    def price(sku):
        return [sku]

    @fallback(lambda error: ["spare"])
    @breaker
    def stream():
        yield "real"

    price("here")
    program = """
        import pickle, sys
        price, stream = pickle.loads(bytes.fromhex(sys.argv[1]))
        price("there"), price.circuit_breaker.force_open()
        print(price("there"), price("listed"), price("here"), list(stream()))
    """
    shown = run_python(program, cloudpickle.dumps((price, stream)).hex()).stdout
    assert shown == "['there'] list price [] ['spare']\n"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copied_handler_keeps_its_options(clone):
    breaker = CircuitBreaker("copied")
    handlers = clone((LastGood(max_size=1, key=str), Default({"rows": []})))
    echo = fallback(*handlers)(breaker(lambda value: value))
    echo(1), echo(2), breaker.force_open()
    assert [echo(1), echo(2)] == [{"rows": []}, 2]


def test_a_function_with_a_queue_says_why_it_cannot_be_pickled(tmp_path):
    deferring = fallback(Defer(SQLiteQueue(tmp_path / "calls.db"), name="work"))
    with pytest.raises(TypeError, match="a module that the other process imports"):
        cloudpickle.dumps(deferring(CircuitBreaker("work")(lambda: None)))
