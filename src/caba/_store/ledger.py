"""The ledger's tables, in SQLite or PostgreSQL. It stores rows, and leaves their meaning to `history`.

`entries` is append-only. `head` is one row that caches the state after the last entry, and is the lock that
every writer takes first.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from caba._errors import InputError, VerificationError, install_command

REVISIONS = ("0001",)
"""The schema's migrations, oldest first. Listed here so that opening a current store needs no Alembic."""
_PAGE = 1000
_WAIT_SECONDS = 60

METADATA = sa.MetaData()
_ENTRIES = sa.Table(
    "entries",
    METADATA,
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("kind", sa.String(32), nullable=False, index=True),
    sa.Column("version", sa.Integer, index=True),
    sa.Column("candidate", sa.String(64), index=True),
    sa.Column("items", sa.String(64)),
    sa.Column("envelope", sa.Text, nullable=False),
)
_HEAD = sa.Table(
    "head",
    METADATA,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("number", sa.Integer, nullable=False),
    sa.Column("state", sa.Text, nullable=False),
)


class Row(NamedTuple):
    """A signed entry, and copies of the fields that it is looked up by."""

    number: int
    kind: str
    version: int | None
    candidate: str | None
    items: str | None
    envelope: str


class HeadRow(NamedTuple):
    """The cached state, the entry that it claims to follow, and the highest entry's number."""

    number: int
    state: str
    envelope: str | None
    last: int | None


class Writer:
    """A transaction that holds the ledger's lock."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection

    def head(self) -> HeadRow:
        return _head(self._connection)

    def append(self, row: Row, state: str) -> None:
        """Add an entry, and swap the head if it is still the entry before."""
        self._connection.execute(_ENTRIES.insert(), row._asdict())
        swap = _HEAD.update().where(_HEAD.c.number == row.number - 1).values(number=row.number, state=state)
        if self._connection.execute(swap).rowcount != 1:
            raise VerificationError(f"The ledger's head is not entry {row.number - 1}. Run caba verify.")


class Ledger:
    """A database that may hold a ledger.

    Raises:
        InputError: The URL names neither SQLite nor PostgreSQL, or its driver is missing.
    """

    def __init__(self, location: Path | str) -> None:
        self._url = _url(location)
        self.name = self._url.database or "" if self._is_sqlite else self._url.render_as_string()
        options = {"timeout": _WAIT_SECONDS, "isolation_level": None} if self._is_sqlite else {}
        try:
            self._engine = sa.create_engine(
                self._url, connect_args=options, pool_pre_ping=not self._is_sqlite
            )
        except ModuleNotFoundError as error:
            raise InputError(
                f"{self.name} needs {error.name}, which is not installed. Run: {install_command('postgres')}"
            ) from error
        if self._is_sqlite:
            sa.event.listen(self._engine, "connect", lambda db, _: db.execute("PRAGMA synchronous = EXTRA"))
            # Left to itself, the driver would commit each statement of a migration alone.
            sa.event.listen(self._engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        weakref.finalize(self, self._engine.dispose)

    @property
    def _is_sqlite(self) -> bool:
        return self._url.get_backend_name() == "sqlite"

    @contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except sa.exc.DBAPIError as error:
            cause = " ".join(str(error.orig).split())
            raise InputError(
                f"{self.name}: the database failed ({cause}). Check that it is reachable, writable and has "
                "free space. The store is whole: caba log shows whether this change was made."
            ) from error

    def exists(self) -> bool:
        """Whether there is a ledger. One of an older format is brought up to date.

        Raises:
            InputError: It has a newer format.
        """
        if self._is_sqlite and not Path(self.name).is_file():
            return False
        with self._transaction() as connection:
            if not sa.inspect(connection).has_table("caba_schema"):
                return False
            revision = connection.execute(sa.text("SELECT version_num FROM caba_schema")).scalar()
        if revision not in REVISIONS:
            raise InputError(
                f"{self.name}: this store has format {revision}, and this caba reads up to {REVISIONS[-1]}. "
                "Upgrade caba."
            )
        if revision != REVISIONS[-1]:
            with self._locked() as connection:
                _migrate(connection)
        return True

    def create(self, first: Row, state: str) -> None:
        """Make the tables and the first entry, or nothing."""
        with self._transaction() as connection:
            _migrate(connection)
            connection.execute(_ENTRIES.insert(), first._asdict())
            connection.execute(_HEAD.insert(), {"id": 1, "number": 0, "state": state})

    @contextmanager
    def _locked(self) -> Iterator[sa.Connection]:
        with self._transaction() as connection:
            connection.execute(_HEAD.update().values(id=1))
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Writer]:
        """Wait for other writers, and commit if the block succeeds."""
        with self._locked() as connection:
            yield Writer(connection)

    def head(self) -> HeadRow:
        with self._transaction() as connection:
            return _head(connection)

    def rows(self, *, through: int) -> Iterator[Row]:
        """Every row in order, a page at a time so that a long read holds up no writer."""
        number = _ENTRIES.c.number
        page = self._select(sa.select(_ENTRIES).where(number <= through).order_by(number).limit(_PAGE))
        while page:
            yield from (Row(*row) for row in page)
            following = number.between(page[-1][0] + 1, through)
            page = self._select(sa.select(_ENTRIES).where(following).order_by(number).limit(_PAGE))

    def find(self, *, last: int | None = None, **equal: object) -> list[Row]:
        """The rows with these values, oldest first; only the `last` few if that is given."""
        query = sa.select(_ENTRIES).filter_by(**equal).order_by(_ENTRIES.c.number.desc()).limit(last)
        return [Row(*row) for row in reversed(self._select(query))]

    def count(self, **equal: object) -> int:
        return int(self._select(sa.select(sa.func.count()).select_from(_ENTRIES).filter_by(**equal))[0][0])

    def item_files(self) -> list[str]:
        """Every file of used items."""
        items = _ENTRIES.c["items"]
        return [row[0] for row in self._select(sa.select(items).where(items.is_not(None)).distinct())]

    def _select(self, query: sa.Executable) -> list[Any]:
        with self._transaction() as connection:
            return list(connection.execute(query))


def has_password(url: str) -> bool:
    """Whether a database URL holds a password."""
    return (parsed := _url(url)).password is not None or "password" in parsed.query


def _url(location: Path | str) -> sa.URL:
    if isinstance(location, Path):
        return sa.URL.create("sqlite", database=str(location))
    fault = InputError(
        "The database must be a URL like postgresql://user@host/name or sqlite:////path/to/file."
    )
    try:
        url = sa.make_url(location)
    except (sa.exc.ArgumentError, ValueError):
        raise fault from None  # The cause would quote a password.
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername != "sqlite" or not url.database:
        raise fault
    return url


def _head(connection: sa.Connection) -> HeadRow:
    # One statement, so that it sees one moment.
    last = sa.select(sa.func.max(_ENTRIES.alias().c.number)).scalar_subquery()
    joined = _HEAD.outerjoin(_ENTRIES, _ENTRIES.c.number == _HEAD.c.number)
    query = sa.select(_HEAD.c.number, _HEAD.c.state, _ENTRIES.c.envelope, last).select_from(joined)
    if (row := connection.execute(query).first()) is None:
        raise VerificationError("The ledger's head row has been removed. Restore the store from a backup.")
    return HeadRow(*row)


def _migrate(connection: sa.Connection) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "caba._store:migrations")
    command.upgrade(config, "head")
