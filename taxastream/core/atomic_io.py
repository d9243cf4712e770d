"""Atomic file writes: a concurrent reader, or a restart after a crash, sees the old or the new content."""

import os
import uuid
from pathlib import Path


def write_atomically(path: Path, content: str | bytes, *, is_durable: bool = True) -> None:
    """Replace `path`. Unless `is_durable`, there is no fsync, and a power loss may leave the file empty."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}")
    try:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)
        if is_durable:
            sync_file(temporary_path)
        temporary_path.replace(path)
    except OSError:
        # A full disk would otherwise gain one partial file per attempt.
        temporary_path.unlink(missing_ok=True)
        raise


def sync_file(path: Path) -> None:
    """Flush the file's content to disk."""
    mode = "rb+" if os.access(path, os.W_OK) else "rb"
    with path.open(mode) as file:
        os.fsync(file.fileno())
