"""Transactions against a real PostgreSQL."""

import pytest
from sqlalchemy import exc, text

from tests.libraries.postgresql import PostgreSQL
from tests.support import counts, eventually
from tripwatch import CallTimeoutError, CircuitOpenError

INSERT = text("INSERT INTO orders VALUES (1)")


@pytest.fixture(scope="module")
def server():
    with PostgreSQL() as running:
        yield running


@pytest.fixture
def engine(recipes, server):
    engine = recipes.connect(server.url.replace("://", "+psycopg://"))
    with engine.begin() as connection:
        connection.execute(text("DROP TABLE IF EXISTS orders; CREATE TABLE orders (id int UNIQUE)"))
    yield engine
    engine.dispose()


def orders(engine):
    with engine.connect() as connection:
        return connection.scalar(text("SELECT count(*) FROM orders"))


def run(recipes, engine, *statements):
    with recipes.transaction(engine) as session:
        for statement in statements:
            session.execute(statement)


def test_duplicates_leave_the_circuit_closed(recipes, engine):
    run(recipes, engine, INSERT)
    for _ in range(20):
        with pytest.raises(exc.IntegrityError):
            run(recipes, engine, INSERT)
    assert (orders(engine), counts(recipes.database)) == (1, {"success": 21})


def test_statement_timeouts_roll_back_and_open_the_circuit(recipes, engine):
    with engine.connect() as connection:
        assert connection.scalar(text("SHOW statement_timeout")) == "2s"
    recipes.database.reconfigure(open_for=600)
    hurry, hang = text("SET LOCAL statement_timeout = 20"), text("SELECT pg_sleep(60)")
    for _ in range(8):
        with pytest.raises(exc.OperationalError):
            run(recipes, engine, INSERT, hurry, hang)
    with pytest.raises(CircuitOpenError, match="QueryCanceled"):
        run(recipes, engine, INSERT)
    assert orders(engine) == 0


def test_a_sync_timeout_lets_a_transaction_commit_after_the_caller_gave_up(recipes, engine):
    recipes.database.reconfigure(timeout=0.05)
    with pytest.raises(TypeError, match="timeout"):
        run(recipes, engine, INSERT)

    @recipes.database
    def place_order():
        with engine.begin() as connection:
            connection.execute(text("SET LOCAL statement_timeout = 0"))
            connection.execute(INSERT)

    with engine.connect() as blocker:
        blocker.execute(text("LOCK TABLE orders"))
        with pytest.raises(CallTimeoutError):
            place_order()
    assert eventually(lambda: orders(engine)) == 1
