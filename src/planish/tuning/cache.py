"""The timing cache: what has been measured, in an SQLite file that concurrent builds share."""

import hashlib
import json
import logging
import os
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

import platformdirs

_log = logging.getLogger("planish.tuning")

_PATIENCE_SECONDS = 10
_APPLICATION_ID = int.from_bytes(b"plan")


def cache_folder() -> Path:
    return Path(os.environ.get("PLANISH_CACHE") or platformdirs.user_cache_path("planish"))


class TimingCache:
    """Whatever goes wrong with the file is a miss, and a file that is someone else's is never written."""

    def __init__(self, path: str | os.PathLike[str] | None, scope: str) -> None:
        """`scope` is part of every key: the processor, the threads and the release."""
        self._is_ours = path is None
        self._path, self._scope = cache_folder() / "timings.sqlite" if path is None else Path(path).expanduser(), scope
        self._seen: dict[str, Any] = {}

    def get(self, subject: str) -> Any:
        """None for a miss."""
        key = self._key(subject)
        if key not in self._seen and os.path.exists(self._path):
            for text, checksum in self._execute("SELECT verdict, checksum FROM timings WHERE key = ?", key):
                if checksum == _digest(f"{key}{text}"):
                    self._seen[key] = json.loads(text)
        return self._seen.get(key)

    def put(self, subject: str, verdict: Any) -> Any:
        """Written at once, so an interrupt loses nothing. Gives what counts from now on, which is the first verdict."""
        key, text = self._key(subject), json.dumps(verdict)
        if (earlier := self.get(subject)) is not None:
            return earlier
        self._execute("INSERT OR REPLACE INTO timings VALUES (?, ?, ?)", key, text, _digest(f"{key}{text}"))
        self._seen[key] = json.loads(text)
        return self._seen[key]

    def _key(self, subject: str) -> str:
        return _digest(f"{self._scope}\n{subject}")

    def _execute(self, statement: str, *parameters: str) -> list[Any]:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, _PATIENCE_SECONDS, isolation_level=None)) as database:
                _claim(database)
                return database.execute(statement, parameters).fetchall()
        except (sqlite3.Error, OSError, ValueError) as error:
            _log.debug("the timing cache %s cannot be used: %s", self._path, error)
            damaged = getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
            if damaged and self._is_ours and os.access(self._path.parent, os.W_OK):
                self._path.unlink(missing_ok=True)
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
