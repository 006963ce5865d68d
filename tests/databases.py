"""The marks that keep a test to one kind of `store`, and a way into either kind from outside."""

import sqlite3
from contextlib import closing

import psycopg
import pytest

in_sqlite, in_postgres = pytest.mark.only_in("sqlite"), pytest.mark.only_in("postgres")


def is_postgres(store):
    return str(store).startswith("postgresql://")


def connect(store):
    """With no transaction but those that are begun by hand."""
    if is_postgres(store):
        return psycopg.connect(store, autocommit=True, options="-c search_path=agent_utilities")
    return closing(sqlite3.connect(store, isolation_level=None, timeout=10, check_same_thread=False))


def sql(store, statement):
    with connect(store) as database:
        cursor = database.execute(statement)
        return cursor.fetchall() if cursor.description else []


def lock(database):
    """Against every writer, until `database.rollback()`."""
    database.execute(
        "BEGIN IMMEDIATE" if isinstance(database, sqlite3.Connection) else "BEGIN; LOCK runs IN SHARE MODE"
    )


def refuse_writes(store):
    if is_postgres(store):
        refuse = "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE 'disk is full'; END$$"
        sql(store, f"{refuse}; CREATE TRIGGER no_room BEFORE INSERT ON journal EXECUTE FUNCTION refuse()")
    else:
        sql(store, "CREATE TRIGGER no_room BEFORE INSERT ON journal BEGIN SELECT RAISE(FAIL, 'disk is full'); END")


def allow_writes(store):
    sql(store, f"DROP TRIGGER no_room {'ON journal' if is_postgres(store) else ''}")


def remove(store):
    sql(store, "DROP SCHEMA agent_utilities CASCADE") if is_postgres(store) else store.unlink()
