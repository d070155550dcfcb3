"""The timing cache: what has been measured, in an SQLite file that concurrent builds share."""

import hashlib
import json
import logging
import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from planish.cache.folder import TIMINGS

_log = logging.getLogger("planish.tuning")

_PATIENCE_SECONDS = 1
_MOST_ROWS = 20_000  # a few megabytes
_APPLICATION_ID = int.from_bytes(b"plan")

# Files whose lock has outlasted our patience, as a stopped build's does. They are tried without waiting, until a write
# gets through.
_locked: set[Path] = set()


class TimingCache:
    """Whatever goes wrong with the file is a miss, and a file that is someone else's is never written."""

    def __init__(
        self, path: str | os.PathLike[str] | None, scope: str, release: str = "", folder: Path | None = None
    ) -> None:
        """Use the file that the user names, or else the one in the cache's folder, if there is one.

        `scope` is part of every key: the processor and the threads. The file keeps only the rows of one release.
        """
        self._is_ours, self._scope, self._prefix = path is None, scope, f"{release}:"
        self._seen: dict[str, Any] = {}
        self._path: Path | None = None
        try:
            self._path = folder and folder / TIMINGS if path is None else Path(path).expanduser()
        except RuntimeError as error:
            _log.debug("the timing cache cannot be used: %s", error)

    def get(self, subject: str) -> Any:
        """None for a miss."""
        key = self._key(subject)
        if key not in self._seen and self._path and os.path.exists(self._path):
            for text, checksum in self._execute(("SELECT verdict, checksum FROM timings WHERE key = ?", key)):
                if checksum == _digest(f"{key}{text}"):
                    self._seen[key] = json.loads(text)
        return self._seen.get(key)

    def put(self, subject: str, verdict: Any) -> Any:
        """Written at once, so an interrupt loses nothing. Gives what counts from now on, which is the first verdict."""
        key, text = self._key(subject), json.dumps(verdict)
        if (earlier := self.get(subject)) is not None:
            return earlier
        self._execute(
            ("INSERT OR REPLACE INTO timings VALUES (?, ?, ?)", key, text, _digest(f"{key}{text}")),
            ("DELETE FROM timings WHERE instr(key, ?) != 1", self._prefix),
            ("DELETE FROM timings WHERE rowid <= last_insert_rowid() - ?", _MOST_ROWS),
        )
        self._seen[key] = json.loads(text)
        return self._seen[key]

    def _key(self, subject: str) -> str:
        return self._prefix + _digest(f"{self._scope}\n{subject}")

    def _execute(self, *statements: tuple[Any, ...]) -> list[Any]:
        """Run statements, each followed by its parameters, in one transaction. Gives the rows that they select."""
        if not (path := self._path):
            return []
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(path, 0 if path in _locked else _PATIENCE_SECONDS)) as database:
                _claim(database)
                with database:
                    rows = [row for text, *parameters in statements for row in database.execute(text, parameters)]
                if database.total_changes:
                    _locked.discard(path)
                return rows
        except (sqlite3.Error, OSError, ValueError) as error:
            _log.debug("the timing cache %s cannot be used: %s", path, error)
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_BUSY:
                _locked.add(path)
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) and self._is_ours:
                with suppress(OSError):
                    path.unlink()
            return []


def _claim(database: sqlite3.Connection) -> None:
    """Make the table, if the file is empty."""
    if database.execute("PRAGMA application_id").fetchone() == (_APPLICATION_ID,):
        return
    with database:
        database.execute("BEGIN IMMEDIATE")
        if database.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
            if database.execute("SELECT name FROM sqlite_master").fetchall():
                raise sqlite3.DatabaseError("it is another program's")
            database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            database.execute("CREATE TABLE timings (key TEXT PRIMARY KEY, verdict TEXT, checksum TEXT)")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
