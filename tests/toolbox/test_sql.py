import contextlib
import secrets
import sqlite3
from urllib.parse import urlsplit

import psycopg
import pytest

from callboard import CallboardError
from callboard.toolbox import sql_tools
from tests.cluster.conftest import _postgres, postgres, postgres_url  # noqa: F401

SHOP = """CREATE TABLE orders (id integer, 城市 text);
INSERT INTO orders VALUES (1, '杭州'), (2, '北京; DELETE'), (3, NULL);"""
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT {} FROM n"


@pytest.fixture
def file(tmp_path):
    with contextlib.closing(sqlite3.connect(path := tmp_path / "商店 #1?.db")) as db:
        db.executescript(SHOP)
    return path


@pytest.fixture
def owner_url(postgres_url):  # noqa: F811
    """A role that may write, so that only the tool's transaction stands in the way."""
    role = f"owner_{secrets.token_hex(4)}"
    with psycopg.connect(postgres_url, autocommit=True) as db:
        db.execute(f"CREATE ROLE {role} LOGIN PASSWORD 'test'")
        db.execute(f"GRANT ALL ON SCHEMA public TO {role}; SET ROLE {role}; {SHOP}")
        db.execute(
            "CREATE FUNCTION wipe() RETURNS void AS 'DELETE FROM orders' LANGUAGE sql; CREATE SEQUENCE s"
        )
    parts = urlsplit(postgres_url)
    return parts._replace(netloc=f"{role}:test@{parts.netloc.rpartition('@')[2]}").geturl()


@pytest.fixture(params=["file", "owner_url"])
def database(request):
    return request.getfixturevalue(request.param)


async def test_an_agent_lists_and_queries(database, use):
    tools = sql_tools(database)
    assert {k: v.lower() for k, v in (await use(tools, "list_tables")).items()} in (
        {"orders": "id integer, 城市 text"},
        {"orders": 'id integer, "城市" text'},
    )
    found = await use(tools, "run_sql", query="SELECT * FROM orders WHERE 城市 LIKE '%; DELETE'; ")
    assert found == {"columns": ["id", "城市"], "rows": [[2, "北京; DELETE"]]}
    assert "nope" in await use(tools, "run_sql", query="SELECT nope FROM orders")


def test_nothing_can_be_changed(database, tmp_path):
    run = sql_tools(database)[1]
    for query in (
        "DELETE FROM orders",
        "DROP TABLE orders",
        "CREATE TEMP TABLE t (a int)",
        "SELECT 1; DELETE FROM orders",
        "SELECT 1; COMMIT; DELETE FROM orders",
        "WITH gone AS (DELETE FROM orders RETURNING id) SELECT * FROM gone",
        "WITH one AS (SELECT 1) UPDATE orders SET id = 0 RETURNING id",
        "SELECT wipe()",
        "SELECT nextval('s')",
        "SELECT set_config('transaction_read_only', 'off', true), wipe()",
        "PRAGMA journal_mode = WAL",
        "UPDATE sqlite_master SET sql = ''",
        f"ATTACH '{tmp_path}/new.db' AS new",
        f"VACUUM INTO '{tmp_path}/new.db'",
        "",
    ):
        with pytest.raises(CallboardError):
            run(query)
    assert run("SELECT count(*), sum(id) FROM orders")["rows"] == [[3, 6]]
    assert not (tmp_path / "new.db").exists()


def test_rows_and_time_are_limited(database):
    found = sql_tools(database, rows=2)[1](ENDLESS.format("i"))
    assert found["rows"] == [[1], [2]] and "first 2 rows" in found["note"]
    with pytest.raises(CallboardError, match=r"stopped after 0\.2 s"):
        sql_tools(database, timeout=0.2)[1](ENDLESS.format("count(*)"))


def test_sqlite_values_and_table_functions(file):
    run = sql_tools(f"sqlite:///{file}")[1]
    (row,) = run("SELECT x'0001', 1e999, hex(zeroblob(9999)), value FROM json_each('[7]')")["rows"]
    assert row == ["<2 bytes>", "inf", "0" * 999 + "…", 7]
    assert len(run("PRAGMA table_info(orders)")["rows"]) == 2


def test_postgresql_values_and_superusers(owner_url, postgres_url):  # noqa: F811
    found = sql_tools(owner_url)[1]("""SELECT 1.10, date '2024-01-02', '{"城": 1}'::jsonb, ARRAY[1.5]""")
    assert found["rows"] == [["1.10", "2024-01-02", {"城": 1}, ["1.5"]]]
    with pytest.raises(CallboardError, match="superuser"):
        sql_tools(postgres_url)[1]("SELECT 1")


@pytest.mark.parametrize(
    "place", ["missing.db", "mysql://me:hunter2@db/shop", "postgresql://me:hunter2%zz@db/x"]
)
def test_a_wrong_database_is_refused_without_its_password(place):
    with pytest.raises(CallboardError) as raised:
        sql_tools(place)
    assert "hunter2" not in str(raised.value)
