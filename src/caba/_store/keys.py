"""Where the signing key comes from: a named file, a CI secret, or the user's configuration folder."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import click

from caba._errors import InputError
from caba._files.folders import sync
from caba._receipts.signing import SigningKey, new_key_pair

SECRET = "CABA_SIGNING_KEY"  # noqa: S105 - The variable's name.


def key_file(named: Path | None) -> Path | None:
    """The key's file; None if it is in the environment."""
    if named is None and os.environ.get(SECRET):
        return None
    return named or Path(click.get_app_dir("caba"), "signing-key.pem")


def own_key(named: Path | None, store_folder: Path, *, create: bool = False) -> SigningKey:
    """The user's key.

    Raises:
        InputError: There is none, others can read it, or it lies in the store that it signs.
    """
    path = key_file(named)
    if path is None:
        return SigningKey(f"${SECRET}", os.environ[SECRET].encode())
    if path.resolve().is_relative_to(store_folder.resolve()):
        raise InputError(f"{path}: whoever can change the store could sign with this key. Keep it elsewhere.")
    if not path.exists():
        if not create:
            raise InputError(
                f"{path}: there is no signing key. Put your team's key there or in ${SECRET}, name one with "
                "--key, or make one with: openssl genpkey -algorithm ed25519"
            )
        _create(path)
    if os.name == "posix" and path.stat().st_mode & 0o077:
        raise InputError(f"{path}: other users can read this private key. Run: chmod 600 {path}")
    return SigningKey(path)


def _create(path: Path) -> None:
    private, public = new_key_pair()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
        draft.write(private)
        draft.flush()
        os.fsync(draft.fileno())
        # A link fails where a rename would replace the key that another process has just made.
        with suppress(FileExistsError):
            os.link(draft.name, path)
            path.with_suffix(".pub").write_bytes(public)
    sync(path.parent)
