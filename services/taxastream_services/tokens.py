"""The bearer tokens of the console and of the monitoring listener."""

import hmac
import os
import re
import secrets
import stat
import tempfile
from ipaddress import ip_address
from pathlib import Path

from filelock import FileLock

from taxastream.core.logging import logger
from taxastream.errors import UserError

TOKEN_VARIABLE = "TAXASTREAM_TOKEN"
TOKEN_FILE_NAME = "console.token"
_TOKEN_BYTES = 24
_TOKEN_PATTERN = re.compile(rb"[0-9a-f]{%d}" % (2 * _TOKEN_BYTES))
_LOCK_TIMEOUT_S = 10


def get_configured_token(host: str) -> str | None:
    """Return the token from the environment, which is required unless `host` is a loopback address."""
    token = os.environ.get(TOKEN_VARIABLE) or None
    if not (token or ip_address(host).is_loopback):
        raise UserError(
            f"The address {host} is reachable from other machines. Set {TOKEN_VARIABLE} in the "
            "environment, or use 127.0.0.1."
        )
    return token


def is_authorized(authorization_header: str, token: str | None) -> bool:
    """Return whether `authorization_header` carries `token`. With no `token`, every request is authorized."""
    if not token:
        return True
    # Servers decode headers as Latin-1, so this restores the bytes that were sent.
    return hmac.compare_digest(authorization_header.encode("latin-1"), os.fsencode(f"Bearer {token}"))


def load_or_create_token(directory: Path) -> str:
    """Return the token stored in `directory`, generating one if no other account can have read it.

    If it cannot be stored privately, the returned token is valid for this process only.
    """
    path = directory / TOKEN_FILE_NAME
    new_token = secrets.token_hex(_TOKEN_BYTES)
    try:
        if stored_token := _read_private_token(path):
            return stored_token
        directory.mkdir(parents=True, exist_ok=True)
        # `serve` and `console` may start at the same time, and must agree on one token.
        with FileLock(directory / f".{TOKEN_FILE_NAME}.lock", timeout=_LOCK_TIMEOUT_S):
            if stored_token := _read_private_token(path):
                return stored_token
            _write_private_token(path, new_token)
    except OSError as error:
        logger.warning(
            f"Cannot store the console's token in {path}: {error.strerror or error}. It will change at the "
            f"next start. Set {TOKEN_VARIABLE} for a permanent one."
        )
    return new_token


def _is_owner_only(file_status: os.stat_result) -> bool:
    return not file_status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def _read_private_token(path: Path) -> str | None:
    """Return None if `path` is missing, damaged or readable by other accounts, so that it is replaced."""
    try:
        file_status = path.lstat()
    except FileNotFoundError:
        return None
    if file_status.st_uid != os.geteuid():
        raise PermissionError("the file belongs to another account")
    if not (stat.S_ISREG(file_status.st_mode) and _is_owner_only(file_status)):
        return None
    content = path.read_bytes().strip()
    return content.decode() if _TOKEN_PATTERN.fullmatch(content) else None


def _write_private_token(path: Path, token: str) -> None:
    # The temporary file has mode 0600 from its creation, so the token is never readable by others.
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".", delete_on_close=False) as file:
        if not _is_owner_only(os.fstat(file.fileno())):
            raise PermissionError("the file system does not support file permissions")
        file.write(f"{token}\n")
        file.close()
        Path(file.name).replace(path)
