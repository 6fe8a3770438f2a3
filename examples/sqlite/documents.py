"""A store of documents that is larger than memory, because each node keeps it in SQLite.

    pbftnet init --app documents:Documents && pbftnet up
    pbftnet submit '{"op": "save", "name": "a", "body": {"$bytes": "aGk="}}'   (in another terminal)
    pbftnet query '"a"'

The database is a working copy. What lasts is the node's data folder: at every start the node calls
`restore` with its last snapshot, and executes the requests that came after it again. So the
database needs no fsync, and no crash can leave it ahead or behind.
"""

import fcntl
import sqlite3
import weakref
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pbftnet

PART_BYTES = 2**20


@dataclass
class Save:
    name: str
    body: bytes
    op: Literal["save"] = "save"


@dataclass
class Delete:
    name: str
    op: Literal["delete"] = "delete"


class Documents(pbftnet.Application):
    def __init__(self):
        self.path, lock = claim_a_file()
        self.db = sqlite3.connect(self.path)
        weakref.finalize(self, release, self.db, lock)
        self.db.executescript("""
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = OFF;
            CREATE TABLE documents (name TEXT PRIMARY KEY, revision INTEGER, body BLOB);
        """)

    def execute(self, request: Save | Delete, context):
        # A locked or full database is this node's trouble alone, so that error stops the node, and
        # never becomes a reply.
        with self.db:
            match request:
                case Save(name, body):
                    revision = self.revision(name) + 1
                    self.db.execute(
                        "REPLACE INTO documents VALUES (?, ?, ?)", (name, revision, body)
                    )
                    return revision
                case Delete(name):
                    gone = self.db.execute("DELETE FROM documents WHERE name = ?", (name,))
                    return gone.rowcount == 1

    def query(self, name, context):
        if not isinstance(name, str):
            raise pbftnet.Reject("ask for a document by its name")
        found = self.db.execute("SELECT revision, body FROM documents WHERE name = ?", (name,))
        return found.fetchone()

    def revision(self, name):
        found = self.db.execute("SELECT revision FROM documents WHERE name = ?", (name,)).fetchone()
        return found[0] if found else 0

    def snapshot(self):
        parts = read_parts(self.path)
        next(parts)  # Begin reading now, so that the requests that run meanwhile are not seen.
        return pbftnet.Frozen(parts)

    def restore(self, parts):
        with self.db:
            self.db.execute("DELETE FROM documents")
        for rows in parts:
            with self.db:
                self.db.executemany("INSERT INTO documents VALUES (?, ?, ?)", rows)


def read_parts(path):
    """Yields None once its read transaction has begun, and then lists of rows."""
    with closing(sqlite3.connect(path, autocommit=False)) as reader:
        # Without ORDER BY, replicas could list the same rows differently.
        rows = reader.execute("SELECT name, revision, body FROM documents ORDER BY name")
        yield None
        part, size = [], 0
        for row in rows:
            part.append(row)
            size += len(row[0]) + len(row[2]) + 100
            if size >= PART_BYTES:
                yield part
                part, size = [], 0
        yield part


def claim_a_file():
    """An empty database file that no other node in this folder is using, and the lock on it."""
    number = 0
    while True:
        number += 1
        lock = Path(f"documents-{number}.lock").open("w")  # noqa: SIM115
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            continue
        for left_over in Path().glob(f"documents-{number}.sqlite*"):
            left_over.unlink()
        return Path(f"documents-{number}.sqlite").absolute(), lock


def release(*resources):
    for each in resources:
        each.close()
