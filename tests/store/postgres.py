"""A real PostgreSQL on loopback, for the length of a test run."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

_REPOSITORY = Path(__file__).parents[2]


def programs():
    """The folder of the server's programs: on PATH, Debian's, or the one that `make test` installs."""
    on_path = [Path(found).resolve()] if (found := shutil.which("initdb")) else []
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)
    found = [*debian, *on_path, _REPOSITORY / ".venv/postgres/bin/initdb"]
    return next((initdb.parent for initdb in found if (initdb.parent / "pg_ctl").exists()), None)


@contextmanager
def server(folder):
    """Yield the URL of a new server, less a database's name."""
    # PostgreSQL refuses to run as root.
    user = {"user": "nobody"} if os.geteuid() == 0 else {}
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="caba-postgres-") as home:
        if user:
            shutil.chown(home, "nobody")

        def run(program, *arguments):
            command = [folder / program, "-D", f"{home}/data", *arguments]
            subprocess.run(command, check=True, capture_output=True, cwd=home, **user)

        run("initdb", "-U", "caba", "--auth=trust", "--no-sync", "--encoding=UTF8", "--locale=C")
        options = f"-p {port} -c listen_addresses=127.0.0.1 -c unix_socket_directories='' -c fsync=off"
        run("pg_ctl", "-o", options, "-l", f"{home}/log", "-w", "start")
        try:
            yield f"postgresql://caba@127.0.0.1:{port}"
        finally:
            run("pg_ctl", "-m", "immediate", "-w", "stop")
