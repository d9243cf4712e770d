"""Writes an export atomically, and replaces nothing but an unmodified earlier export."""

import os
import shutil
import time
import uuid
import zipfile
from collections.abc import Generator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Protocol, cast

from taxastream.core.atomic_io import sync_file
from taxastream.errors import UserError

# By these, an earlier export is recognized: as a zip's comment, and as a file in a directory.
_EXPORT_MARKER = b"taxastream export"
_FINGERPRINT_FILE_NAME = ".taxastream-export"
_UNFINGERPRINTED_FILE_NAMES = (_FINGERPRINT_FILE_NAME, ".DS_Store", "Thumbs.db")
_ZIP_ENTRY_MODE = 0o644


class PackageWriter(Protocol):
    """Adds files to a zip or to a directory, by their relative paths."""

    def open_file(self, relative_path: str) -> AbstractContextManager[BinaryIO]:
        """Open a top-level file for streaming. A zip compresses it."""

    def write_file(self, relative_path: str, content: bytes) -> None:
        """Write a whole file. A zip stores it uncompressed, which suits images."""


class _DirectoryWriter:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def open_file(self, relative_path: str) -> AbstractContextManager[BinaryIO]:
        return (self._directory / relative_path).open("wb")

    def write_file(self, relative_path: str, content: bytes) -> None:
        path = self._directory / relative_path
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)


class _ZipWriter:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def open_file(self, relative_path: str) -> AbstractContextManager[BinaryIO]:
        entry = _create_zip_entry(relative_path, zipfile.ZIP_DEFLATED)
        return cast(BinaryIO, self._archive.open(entry, "w", force_zip64=True))

    def write_file(self, relative_path: str, content: bytes) -> None:
        self._archive.writestr(_create_zip_entry(relative_path, zipfile.ZIP_STORED), content)


class ExportDestination:
    """The output path of an export. Create it before any other work, since it raises if the path is taken.

    Args:
        file_signature: For a format that is a single file, the bytes with which our exports of it start.
            Without one, the export is a package: a zip if `path` ends with .zip, and else a directory.

    Attributes:
        has_earlier_export: Whether the export will replace another.
    """

    def __init__(self, path: Path | str, file_signature: bytes = b"") -> None:
        self.path = Path(path).expanduser().resolve()
        self._file_signature = file_signature
        self._is_directory = not file_signature and self.path.suffix.lower() != ".zip"
        self.has_earlier_export = self._check_for_earlier_export()

    @contextmanager
    def open_package(self) -> Generator[PackageWriter]:
        """Yield a writer whose files appear at `path` only if the block succeeds."""
        with self.stage_output() as draft_path:
            if self._is_directory:
                draft_path.mkdir()
                yield _DirectoryWriter(draft_path)
                (draft_path / _FINGERPRINT_FILE_NAME).write_bytes(_fingerprint_directory(draft_path))
            else:
                with zipfile.ZipFile(draft_path, "x") as archive:
                    archive.comment = _EXPORT_MARKER
                    yield _ZipWriter(archive)

    @contextmanager
    def stage_output(self) -> Generator[Path]:
        """Yield an unused path beside `path`, and move what the block creates there to `path` on success."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft_path = self.path.with_name(f".taxastream-draft-{uuid.uuid4().hex}")
        replaced_path = self.path.with_name(f".taxastream-old-{uuid.uuid4().hex}")
        try:
            yield draft_path
            if draft_path.is_file():
                sync_file(draft_path)
            # Writing may have taken hours, in which something else may have been put there.
            self._check_for_earlier_export()
            if self.path.is_dir():
                self.path.rename(replaced_path)
            draft_path.replace(self.path)
            shutil.rmtree(replaced_path, ignore_errors=True)
        finally:
            shutil.rmtree(draft_path, ignore_errors=True)
            draft_path.unlink(missing_ok=True)

    def _check_for_earlier_export(self) -> bool:
        """Return whether an unmodified export is at `path`. Raise `UserError` if anything else is."""
        if not self.path.exists():
            return False
        if self._is_directory and self.path == Path.cwd():
            raise UserError(
                f"{self.path} is the current directory. Give the name of a new directory or of a .zip."
            )
        with suppress(OSError):
            if self._is_directory and not any(self.path.iterdir()):
                return False
            if self._is_unmodified_export():
                return True
        raise UserError(
            f"{self.path} exists, and is not an unmodified taxastream export. Give another name, or move it."
        )

    def _is_unmodified_export(self) -> bool:
        if self._is_directory:
            return (self.path / _FINGERPRINT_FILE_NAME).read_bytes() == _fingerprint_directory(self.path)
        if not self.path.is_file():
            return False
        with self.path.open("rb") as file:
            if self._file_signature:
                return file.read(len(self._file_signature)) == self._file_signature
            # A zip ends with its comment.
            file.seek(-len(_EXPORT_MARKER), os.SEEK_END)
            return file.read() == _EXPORT_MARKER


def _fingerprint_directory(directory: Path) -> bytes:
    """Return a summary of the files in `directory` that changes when one is added, removed or saved."""
    file_count = 0
    total_size_bytes = 0
    modification_time_sum_s = 0
    for parent, _, file_names in directory.walk():
        for file_name in file_names:
            if file_name not in _UNFINGERPRINTED_FILE_NAMES:
                file_status = (parent / file_name).lstat()
                file_count += 1
                total_size_bytes += file_status.st_size
                modification_time_sum_s += int(file_status.st_mtime)
    return _EXPORT_MARKER + f" {file_count} {total_size_bytes} {modification_time_sum_s}\n".encode()


def _create_zip_entry(relative_path: str, compression_method: int) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(relative_path, time.gmtime()[:6])
    entry.compress_type = compression_method
    entry.external_attr = _ZIP_ENTRY_MODE << 16
    return entry
