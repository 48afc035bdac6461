"""The layout of a SQLite store, and how a file is checked and brought up to date."""

import sqlite3
from collections.abc import Sequence

from callboard.base.errors import StoreError

APPLICATION_ID = 0x43616C6C  # "Call"

# The format version is the number of migrations applied. Never edit a released one: add another.
MIGRATIONS = [
    """
    CREATE TABLE runs (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, app TEXT NOT NULL, session TEXT NOT NULL,
        user TEXT, root TEXT NOT NULL, status TEXT NOT NULL, due_at REAL, inbox INTEGER NOT NULL,
        cancelling INTEGER NOT NULL, created_at REAL NOT NULL, updated_at REAL NOT NULL,
        state TEXT, state_since REAL, parent TEXT, summary TEXT NOT NULL
    );
    CREATE INDEX runs_by_session ON runs (session, app);
    CREATE INDEX runs_by_status ON runs (status);
    CREATE INDEX runs_by_user ON runs (user) WHERE user IS NOT NULL;
    CREATE INDEX runs_by_parent ON runs (parent) WHERE parent IS NOT NULL;
    CREATE INDEX cases_by_state ON runs (app, state, state_since) WHERE state IS NOT NULL;
    CREATE INDEX cases_by_age ON runs (app, state_since) WHERE state IS NOT NULL;
    CREATE INDEX runs_due ON runs (app, due_at) WHERE due_at IS NOT NULL;
    CREATE TABLE run_keys (
        app TEXT NOT NULL, key TEXT NOT NULL, run_id TEXT NOT NULL, PRIMARY KEY (app, key)
    ) WITHOUT ROWID;
    CREATE INDEX keys_by_run ON run_keys (run_id);
    CREATE TABLE entries (
        run INTEGER NOT NULL, seq INTEGER NOT NULL, scope TEXT NOT NULL, name TEXT NOT NULL,
        kind TEXT NOT NULL, at REAL NOT NULL, data TEXT NOT NULL, position INTEGER
    );
    CREATE UNIQUE INDEX entries_in_order ON entries (run, seq);
    CREATE INDEX entries_by_scope ON entries (run, scope, seq);
    CREATE TABLE leases (
        epoch INTEGER PRIMARY KEY AUTOINCREMENT, app TEXT NOT NULL, session TEXT NOT NULL,
        owner TEXT NOT NULL, expires_at REAL NOT NULL, UNIQUE (app, session)
    );
    CREATE TABLE conversation (
        app TEXT NOT NULL, session TEXT NOT NULL, position INTEGER NOT NULL, run INTEGER NOT NULL,
        seq INTEGER NOT NULL, PRIMARY KEY (app, session, position)
    ) WITHOUT ROWID;
    CREATE TABLE state (
        number INTEGER PRIMARY KEY, app TEXT NOT NULL, session TEXT NOT NULL, key TEXT NOT NULL,
        value TEXT NOT NULL, UNIQUE (app, session, key)
    );
    CREATE TABLE mail (
        run_id TEXT NOT NULL, number INTEGER NOT NULL, body TEXT NOT NULL, PRIMARY KEY (run_id, number)
    ) WITHOUT ROWID;
    CREATE TABLE requests (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, run_id TEXT NOT NULL, kind TEXT NOT NULL,
        status TEXT NOT NULL, request TEXT NOT NULL, answer TEXT
    );
    CREATE INDEX requests_by_run ON requests (run_id, status);
    CREATE INDEX requests_for_people ON requests (number) WHERE status = 'open' AND kind != 'event';
    CREATE TABLE artifacts (
        number INTEGER PRIMARY KEY, run_id TEXT NOT NULL, id TEXT NOT NULL, app TEXT NOT NULL,
        session TEXT NOT NULL, user TEXT, at REAL NOT NULL, name TEXT NOT NULL, media_type TEXT NOT NULL,
        size INTEGER NOT NULL, content BLOB NOT NULL, UNIQUE (run_id, id)
    );
    CREATE INDEX artifacts_by_session ON artifacts (app, session, id);
    CREATE TABLE shelves (
        number INTEGER PRIMARY KEY, app TEXT NOT NULL, kind TEXT NOT NULL, owner TEXT NOT NULL,
        size INTEGER NOT NULL, UNIQUE (app, kind, owner)
    );
    CREATE TABLE passages (
        number INTEGER PRIMARY KEY AUTOINCREMENT, shelf INTEGER NOT NULL, id TEXT NOT NULL,
        source TEXT NOT NULL, digest TEXT NOT NULL, at REAL NOT NULL, text TEXT NOT NULL, terms TEXT NOT NULL,
        UNIQUE (shelf, id)
    );
    CREATE INDEX passages_by_age ON passages (shelf);
    CREATE INDEX passages_by_text ON passages (shelf, source, digest);
    CREATE VIRTUAL TABLE terms USING fts5 (tokens, content='', detail=none, columnsize=0, tokenize='ascii');
    CREATE TABLE vectors (
        passage INTEGER NOT NULL, embedder TEXT NOT NULL, vector BLOB NOT NULL, UNIQUE (passage, embedder)
    );
    CREATE TABLE sources (
        shelf INTEGER NOT NULL, source TEXT NOT NULL, version TEXT NOT NULL, PRIMARY KEY (shelf, source)
    ) WITHOUT ROWID
    """,
    """
    CREATE TABLE effects (
        number INTEGER PRIMARY KEY, run_id TEXT NOT NULL, place TEXT NOT NULL, app TEXT NOT NULL,
        session TEXT NOT NULL, identity TEXT NOT NULL, status TEXT NOT NULL, guarded INTEGER NOT NULL,
        attempt INTEGER NOT NULL, certainty INTEGER NOT NULL, record TEXT NOT NULL, UNIQUE (run_id, place)
    );
    CREATE INDEX effects_by_identity ON effects (session, identity, app);
    CREATE INDEX effects_by_status ON effects (session, status, app) WHERE guarded;
    CREATE INDEX effects_unindexed ON effects (app, status) WHERE identity = '';
    INSERT INTO effects (run_id, place, app, session, identity, status, guarded, attempt, certainty, record)
        SELECT id, '', app, session, '',
            CASE WHEN status IN ('done', 'cancelled') THEN 'done' ELSE 'waiting' END, FALSE, 0, 0, '{}'
        FROM runs WHERE EXISTS (
            SELECT 1 FROM entries WHERE run = runs.number AND substr(data, 1, 14) = '{"type":"tool"'
        );
    CREATE TABLE claims (
        app TEXT NOT NULL, digest TEXT NOT NULL, tool TEXT NOT NULL, holder TEXT NOT NULL,
        run_id TEXT NOT NULL, place TEXT NOT NULL, made INTEGER NOT NULL, PRIMARY KEY (app, digest)
    ) WITHOUT ROWID;
    CREATE INDEX claims_unused ON claims (run_id, place) WHERE NOT made;
    CREATE TABLE overwrites (
        app TEXT NOT NULL, session TEXT NOT NULL, version INTEGER NOT NULL, key TEXT NOT NULL,
        run_id TEXT NOT NULL, seq INTEGER NOT NULL, path TEXT NOT NULL, patch TEXT NOT NULL, at REAL NOT NULL,
        PRIMARY KEY (app, session, version, key)
    );
    UPDATE runs SET due_at = 0 WHERE status = 'waiting' AND summary LIKE '%"doing":{%';
    ALTER TABLE artifacts ADD COLUMN seq INTEGER;
    ALTER TABLE runs ADD COLUMN origin TEXT;
    UPDATE runs SET origin = json_extract(summary, '$.forked_from[0]')
        WHERE summary NOT LIKE '%"forked_from":[]}';
    CREATE TABLE listings (
        run INTEGER PRIMARY KEY, app TEXT NOT NULL, touched_at REAL NOT NULL, cost REAL NOT NULL,
        late_at REAL, outcome TEXT NOT NULL, said TEXT NOT NULL
    );
    INSERT INTO listings SELECT number, app, updated_at, coalesce(json_extract(summary, '$.usage.cost'), 0),
        (SELECT json_extract(value, '$.deadline') FROM json_each(summary, '$.cases')
            WHERE key = root AND status NOT IN ('done', 'cancelled')),
        lower(substr(printf('%s %s %s', state, json_extract(summary, '$.reason'), coalesce(
            (SELECT json_extract(value, '$.case') FROM json_each(summary, '$.cases') WHERE key = root),
            json_extract(summary, '$.output'))), 1, 1000)),
        lower(printf('%s %s %s %s', id, session, user,
            (SELECT substr(data, 10, 1000) FROM entries WHERE run = number AND seq = 1)))
        FROM runs;
    ALTER TABLE requests ADD COLUMN for_user INTEGER NOT NULL DEFAULT FALSE;
    ALTER TABLE requests ADD COLUMN assignee TEXT;
    ALTER TABLE requests ADD COLUMN late_at REAL;
    ALTER TABLE requests ADD COLUMN amount REAL;
    ALTER TABLE requests ADD COLUMN words TEXT NOT NULL DEFAULT '';
    UPDATE requests SET for_user = json_extract(request, '$.for_user'),
        assignee = json_extract(request, '$.assignee'), late_at = json_extract(request, '$.deadline'),
        words = lower(substr(json_extract(request, '$.id', '$.assignee', '$.title', '$.payload'), 1, 1000))
        WHERE kind != 'event';
    CREATE INDEX requests_for_staff ON requests (number)
        WHERE status = 'open' AND kind != 'event' AND NOT for_user;
    CREATE INDEX requests_for_users ON requests (run_id) WHERE for_user;
    CREATE INDEX runs_open ON runs (session, app) WHERE status IN ('running', 'waiting');
    CREATE INDEX runs_by_origin ON runs (origin) WHERE origin IS NOT NULL
    """,
]


def prepare(db: sqlite3.Connection, path: str, migrations: Sequence[str] = MIGRATIONS) -> None:
    """Refuse a file that is not ours to change; otherwise migrate it, all or nothing."""
    if version_of(db, path, migrations) == len(migrations):
        return
    # Small pages pack journal rows tightly: a tool loop's store is 30% smaller than with the default.
    db.execute("PRAGMA page_size = 1024")
    db.execute("PRAGMA journal_mode = WAL")
    db.execute("BEGIN IMMEDIATE")
    with db:
        # Asked again under the lock, since another process may have got here first.
        for migration in migrations[version_of(db, path, migrations) :]:
            for statement in migration.split(";"):
                db.execute(statement)
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {len(migrations)}")


def version_of(db: sqlite3.Connection, path: str, migrations: Sequence[str]) -> int:
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != APPLICATION_ID and (tables or application or version):
        raise StoreError(f"{path} is a SQLite database, but not a Callboard store. Choose another path.")
    if version > len(migrations):
        raise StoreError(
            f"The store {path} has format {version}, from a newer Callboard; this one reads up to format "
            f"{len(migrations)}. Upgrade Callboard. The store was not changed."
        )
    return int(version)
