"""Make the nth write of a process fail, or kill or interrupt the process there."""

import errno
import os
import signal
import sqlite3
import sys

import sqlalchemy as sa

_FILE_EVENTS = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "os.symlink", "os.chmod"}


def arm(nth, *, kill=False, interrupt=False):  # noqa: C901
    """Count files opened for writing, synced, renamed or removed, statements that write, and commits."""
    left = nth

    def write(error=None):
        nonlocal left
        left -= 1
        if left == 0 and kill:
            os.kill(os.getpid(), signal.SIGKILL)
        if left == 0 and interrupt:
            signal.raise_signal(signal.SIGINT)
        # A disk that is full stays full.
        if left <= 0 and not interrupt:
            raise error or OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def audited(event, arguments):
        opens = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        frees = event in ("os.remove", "os.rmdir") and not kill
        if (opens or event in _FILE_EVENTS) and not frees:
            write()

    def database():
        write(sa.exc.OperationalError(None, None, sqlite3.OperationalError("database or disk is full")))

    def statement(connection, _cursor, text, *_):
        if text.split()[0] in ("INSERT", "UPDATE", "CREATE"):
            connection.info["wrote"] = True
            database()

    def commit(connection):
        if connection.info.pop("wrote", False):
            database()

    real_sync = os.fsync
    os.fsync = lambda descriptor: (write(), real_sync(descriptor))
    sa.event.listen(sa.Engine, "before_cursor_execute", statement)
    sa.event.listen(sa.Engine, "commit", commit)
    sys.addaudithook(audited)
