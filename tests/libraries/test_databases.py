"""Database drivers and ORMs, called under a plain breaker.

Each PostgreSQL client is a function that connects and runs one statement. Given a breaker, it
guards a step that the library itself calls, to see how the library passes on a rejection.
"""

import asyncio
import sqlite3
from contextlib import closing

import asyncpg
import psycopg
import psycopg2
import pymysql
import pytest
import sqlalchemy
from django.db.utils import ConnectionHandler
from pymysql.constants import ER
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import create_async_engine

from tests.libraries.postgresql import PostgreSQL
from tests.libraries.support import ANSWERED, REJECTION, judged, set_up_django


@pytest.fixture(scope="module")
def port():
    with PostgreSQL() as server:
        with psycopg.connect(server.url, autocommit=True) as connection:
            connection.execute(
                """
                CREATE TABLE orders (id int PRIMARY KEY, version int);
                INSERT INTO orders VALUES (1, 1);
                CREATE ROLE crowded LOGIN CONNECTION LIMIT 0;
                """
            )
        yield server.port


def url(port, user="postgres", driver=""):
    return f"postgresql{driver}://{user}@127.0.0.1:{port}/postgres"


def ask(breaker):
    if breaker:
        breaker.call(int)


def with_psycopg(port, sql, user="postgres", breaker=None):
    with psycopg.connect(url(port, user)) as connection, connection.transaction():
        ask(breaker)
        connection.execute(sql)


def with_psycopg2(port, sql, user="postgres", breaker=None):
    with closing(psycopg2.connect(url(port, user))) as connection:
        ask(breaker)
        connection.cursor().execute(sql)


def with_asyncpg(port, sql, user="postgres", breaker=None):
    async def init(connection):
        ask(breaker)

    async def run():
        async with asyncpg.create_pool(url(port, user), min_size=1, init=init) as pool:
            await pool.execute(sql)

    asyncio.run(run())


def with_sqlalchemy(port, sql, user="postgres", breaker=None):
    class Guarded(sqlalchemy.TypeDecorator):
        """SQLAlchemy wraps what this raises in a `StatementError`."""

        impl, cache_ok = sqlalchemy.Integer, True

        def process_bind_param(self, value, dialect):
            ask(breaker)

    engine = sqlalchemy.create_engine(url(port, user, "+psycopg"), poolclass=sqlalchemy.NullPool)
    with engine.connect() as connection:
        connection.execute(sqlalchemy.select(sqlalchemy.literal(1, Guarded)))
        connection.exec_driver_sql(sql)


def with_async_sqlalchemy(port, sql, user="postgres", breaker=None):
    async def run():
        engine = create_async_engine(url(port, user, "+asyncpg"), poolclass=sqlalchemy.NullPool)
        sqlalchemy.event.listen(engine.sync_engine, "do_connect", lambda *_: ask(breaker))
        async with engine.connect() as connection:
            await connection.exec_driver_sql(sql)

    asyncio.run(run())


def with_django(port, sql, user="postgres", breaker=None):
    set_up_django()
    database = {"NAME": "postgres", "USER": user, "HOST": "127.0.0.1", "PORT": port}
    handler = ConnectionHandler(
        {"default": {"ENGINE": "django.db.backends.postgresql", **database}}
    )
    guarded = breaker.call if breaker else lambda execute, *args: execute(*args)
    with closing(handler["default"]) as connection, connection.execute_wrapper(guarded):
        connection.cursor().execute(sql)


def raising(state):
    return f"DO 'BEGIN RAISE SQLSTATE ''{state}''; END'"


@pytest.mark.parametrize(
    "run",
    [
        with_psycopg,
        with_psycopg2,
        with_asyncpg,
        with_sqlalchemy,
        with_async_sqlalchemy,
        with_django,
    ],
)
class TestEveryPostgreSQLClient:
    @pytest.mark.parametrize(
        "sql",
        [
            pytest.param("INSERT INTO orders VALUES (1)", id="duplicate"),
            pytest.param("SELECT 1 / 0", id="bad data"),
            pytest.param("SELECT * FROM nowhere", id="no such table"),
            pytest.param(raising("P0001"), id="a trigger's refusal"),
            pytest.param(raising("40001"), id="serialization failure"),
            pytest.param(raising("40P01"), id="deadlock"),
            pytest.param(raising("55P03"), id="NOWAIT"),
        ],
    )
    def test_a_healthy_no(self, run, port, sql):
        assert judged(run, port, sql) == ANSWERED

    def test_a_throttle(self, run, port):
        assert judged(run, port, "SELECT 1", "crowded")[0] == "failure"

    def test_a_server_fault(self, run, port):
        outcome, error_type, _ = judged(run, port, raising("53100"))
        assert outcome == "failure"
        assert "DiskFull" in error_type

    def test_a_connection_that_the_server_ends(self, run, port):
        assert judged(run, port, "SELECT pg_terminate_backend(pg_backend_pid())")[0] == "failure"

    def test_unreachable(self, run, dead_port):
        assert judged(run, dead_port, "SELECT 1")[0] == "failure"

    def test_our_own_rejection(self, run, port, rejecting):
        assert judged(run, port, "SELECT 1", "postgres", rejecting) == REJECTION


class Order(orm.declarative_base()):
    __tablename__ = "orders"
    id = orm.mapped_column(sqlalchemy.Integer, primary_key=True)
    version = orm.mapped_column(sqlalchemy.Integer)
    __mapper_args__ = {"version_id_col": version}  # noqa: RUF012


@pytest.fixture
def engine(port):
    options = {"pool_size": 1, "max_overflow": 0, "pool_timeout": 0.001}
    engine = sqlalchemy.create_engine(url(port, driver="+psycopg"), **options)
    yield engine
    engine.dispose()


def test_sqlalchemys_own_healthy_noes(engine):
    with orm.Session(engine) as session:
        assert judged(session.get_one, Order, 2) == ANSWERED
        assert judged(session.execute(sqlalchemy.text("VALUES (1), (2)")).one) == ANSWERED
        order = session.get_one(Order, 1)
        session.execute(sqlalchemy.text("DELETE FROM orders"))
        session.expire(order, ["version"])
        assert judged(getattr, order, "version") == ANSWERED
    with orm.Session(engine) as session:
        order = session.get_one(Order, 1)
        session.execute(sqlalchemy.text("UPDATE orders SET version = 2"))
        order.id = 3
        assert judged(session.flush) == ANSWERED


def test_a_statement_that_sqlalchemy_cannot_send_is_the_clients_own_fault(engine):
    status = sqlalchemy.Enum("paid", "sent", native_enum=False, validate_strings=True)
    bad_value = sqlalchemy.select(sqlalchemy.literal("what a customer typed", status))
    with engine.connect() as connection:
        for statement in (bad_value, sqlalchemy.text("SELECT :missing"), "SELECT 1"):
            assert judged(connection.execute, statement)[0] == "ignored"


def test_a_full_pool_is_the_clients_own_fault(engine):
    with engine.connect():
        assert judged(engine.connect) == ("ignored", "sqlalchemy.exc.TimeoutError", 0)


@pytest.mark.parametrize(
    ("number", "outcome"),
    [
        (ER.DUP_ENTRY, "success"),
        (ER.LOCK_DEADLOCK, "success"),
        (ER.CONSTRAINT_FAILED, "success"),
        (ER.BAD_FIELD_ERROR, "success"),
        (ER.CON_COUNT_ERROR, "failure"),
        (ER.SERVER_SHUTDOWN, "failure"),
    ],
)
def test_pymysql_given_a_servers_error_packet(number, outcome):
    packet = b"\xff" + number.to_bytes(2, "little") + b"#HY000No"
    assert judged(pymysql.err.raise_mysql_exception, packet)[0] == outcome


def test_pymysql_with_an_unreachable_server(dead_port):
    verdict = judged(lambda: pymysql.connect(host="127.0.0.1", port=dead_port))
    assert verdict == ("failure", "pymysql.err.OperationalError", 0)


def test_sqlite(tmp_path):
    with (
        closing(sqlite3.connect(tmp_path / "db", timeout=0)) as connection,
        closing(sqlite3.connect(tmp_path / "db")) as other,
    ):
        connection.executescript("CREATE TABLE t (id PRIMARY KEY); INSERT INTO t VALUES (1)")
        assert judged(connection.executescript, "INSERT INTO t VALUES (1)") == ANSWERED
        assert judged(connection.execute, "SELECT * FROM nowhere") == ANSWERED
        other.execute("BEGIN EXCLUSIVE")
        assert judged(connection.execute, "SELECT * FROM t")[0] == "failure"
    assert judged(sqlite3.connect, tmp_path / "no" / "db")[0] == "failure"
