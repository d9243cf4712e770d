"""One interface to the files below a local directory or an S3 prefix."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from stat import S_ISREG
from typing import TYPE_CHECKING, Any, NamedTuple

from taxastream.core.atomic_io import sync_file, write_atomically
from taxastream.core.workspace import StorageLocation
from taxastream.errors import UserError, get_first_line

if TYPE_CHECKING:
    from pyarrow.fs import FileInfo, FileSystem

_CHUNK_BYTES = 2**22


class FileStatus(NamedTuple):
    size_bytes: int
    modified_at: float
    """Unix time, by the clock of the storage."""


class StorageUnavailableError(UserError):
    """The object store refused or did not answer, which says nothing about the files in it."""


class FileStore:
    """Paths are relative to `location`, with `/` as separator. Hidden local files are included."""

    def __init__(self, location: StorageLocation) -> None:
        self.location = location
        self.is_local = isinstance(location, Path)

    def list_names(self, directory: str) -> list[str]:
        """Return the names in `directory`, or none if it does not exist. Locally, no file is inspected."""
        if isinstance(self.location, str):
            return list(self.list_files(directory))
        try:
            return os.listdir(self.location / directory)  # noqa: PTH208 (a log has thousands of names)
        except FileNotFoundError, NotADirectoryError:
            return []

    def list_files(self, directory: str) -> dict[str, FileStatus]:
        """Return the status of each file directly in `directory`, by name."""
        if self.is_local:
            return self.get_statuses(directory, self.list_names(directory))
        return {
            entry.base_name: FileStatus(entry.size, entry.mtime_ns / 1e9)
            for entry in self._list_bucket_entries(directory)
            if entry.is_file
        }

    def list_tree(self, directory: str) -> dict[str, int]:
        """Return the size in bytes of each S3 object at any depth below `directory`, by its path."""
        entries = self._list_bucket_entries(directory, is_recursive=True)
        return {entry.path: entry.size for entry in entries if entry.is_file}

    def list_directories(self, directory: str) -> list[str]:
        """Return the sorted names of the subdirectories of `directory`."""
        if isinstance(self.location, str):
            entries = self._list_bucket_entries(directory)
            return sorted(entry.base_name for entry in entries if not entry.is_file)
        parent_path = self.location / directory
        return sorted(name for name in self.list_names(directory) if (parent_path / name).is_dir())

    def get_statuses(self, directory: str, file_names: Collection[str]) -> dict[str, FileStatus]:
        """Return the status of those of `file_names` that are regular files in `directory`."""
        if not file_names:
            return {}
        if isinstance(self.location, str):
            all_statuses = self.list_files(directory)
            return {name: all_statuses[name] for name in file_names if name in all_statuses}
        parent_path = self.location / directory
        statuses = {}
        for name in file_names:
            with suppress(FileNotFoundError, NotADirectoryError):
                status = os.stat(f"{parent_path}/{name}")  # noqa: PTH116 (a Path costs more than the call)
                if S_ISREG(status.st_mode):
                    statuses[name] = FileStatus(status.st_size, status.st_mtime)
        return statuses

    @contextmanager
    def open_file(self, path: str) -> Generator[Any]:
        """Yield a seekable binary file. Raise `FileNotFoundError` if there is none."""
        if isinstance(self.location, Path):
            with (self.location / path).open("rb") as file:
                yield file
            return
        with self._translate_bucket_errors():
            remote_file = self._get_bucket_filesystem().open_input_file(path)
        with remote_file:
            yield remote_file

    def read_bytes(self, path: str) -> bytes | None:
        """Return the file's content, or None if it does not exist."""
        try:
            with self.open_file(path) as file, self._translate_bucket_errors():
                return file.read()
        except FileNotFoundError, NotADirectoryError:
            return None

    def read_chunks(self, path: str) -> Iterator[bytes]:
        with self.open_file(path) as file, self._translate_bucket_errors():
            size_bytes = file.seek(0, os.SEEK_END) if self.is_local else file.size()
            file.seek(0)
            for offset in range(0, size_bytes, _CHUNK_BYTES):
                yield file.read(min(_CHUNK_BYTES, size_bytes - offset))

    def compute_sha256(self, path: str) -> str:
        """Return the hexadecimal digest of the file."""
        digest = hashlib.sha256()
        for chunk in self.read_chunks(path):
            digest.update(chunk)
        return digest.hexdigest()

    def write_bytes(self, path: str, content: bytes, *, is_durable: bool = True) -> None:
        """Replace the file atomically. Unless `is_durable`, a power loss may leave it old or empty."""
        if isinstance(self.location, Path):
            destination = self.location / path
            if is_durable:
                destination.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(destination, content, is_durable=is_durable)
            return
        with self._translate_bucket_errors():
            filesystem = self._get_bucket_filesystem()
            # deltalake's stream takes only bytes, and pyarrow passes on bytes only from its own buffer.
            with filesystem.open_output_stream(path, None, buffer_size=2 * _CHUNK_BYTES) as stream:
                for offset in range(0, len(content), _CHUNK_BYTES):
                    stream.write(content[offset : offset + _CHUNK_BYTES])

    def download_file(self, path: str, destination: Path) -> None:
        """Copy a file to the local `destination`, which appears complete or not at all."""
        destination.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = destination.with_name(f".{uuid.uuid4().hex}")
        try:
            if isinstance(self.location, Path):
                shutil.copy2(self.location / path, temporary_path)
            else:
                with temporary_path.open("wb") as temporary_file:
                    temporary_file.writelines(self.read_chunks(path))
            sync_file(temporary_path)
            temporary_path.replace(destination)
        finally:
            temporary_path.unlink(missing_ok=True)

    def delete_file(self, path: str) -> None:
        """Delete the file if it exists."""
        if isinstance(self.location, Path):
            (self.location / path).unlink(missing_ok=True)
            return
        with suppress(FileNotFoundError), self._translate_bucket_errors():
            self._get_bucket_filesystem().delete_file(path)

    def _list_bucket_entries(self, directory: str, *, is_recursive: bool = False) -> list[FileInfo]:
        from pyarrow.fs import FileSelector

        with self._translate_bucket_errors():
            selector = FileSelector(directory, allow_not_found=True, recursive=is_recursive)
            entries = self._get_bucket_filesystem().get_file_info(selector)
        # Some tools upload an empty object per directory, which is listed as a file but cannot be read.
        parent_paths = {directory, *(entry.path.rpartition("/")[0] for entry in entries)}
        return [entry for entry in entries if not (entry.is_file and entry.path.rstrip("/") in parent_paths)]

    def _get_bucket_filesystem(self) -> FileSystem:
        aws_variables = frozenset(
            (name, value) for name, value in os.environ.items() if name.startswith("AWS_")
        )
        return _connect_to_bucket(str(self.location), aws_variables)

    @contextmanager
    def _translate_bucket_errors(self) -> Generator[None]:
        """Raise `StorageUnavailableError` for a failed S3 request. Local errors pass through."""
        if self.is_local:
            yield
            return
        from deltalake.exceptions import DeltaError

        try:
            yield
        except FileNotFoundError:
            raise
        except (DeltaError, OSError) as error:
            raise StorageUnavailableError(
                f"Cannot use {self.location}: {get_first_line(error)} "
                "Check `storage` and the AWS_ variables, and that the bucket exists."
            ) from error


@lru_cache(maxsize=8)
def _connect_to_bucket(uri: str, aws_variables: frozenset[tuple[str, str]]) -> FileSystem:
    """Use deltalake's S3 client. It reads `aws_variables` from the environment, so they key the cache."""
    from deltalake.fs import DeltaStorageHandler
    from pyarrow.fs import PyFileSystem

    return PyFileSystem(DeltaStorageHandler(uri))
