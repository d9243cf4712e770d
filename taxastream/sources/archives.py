"""Extracts zip archives into temporary directories, rejecting path traversal and excessive expansion."""

import atexit
import hashlib
import os
import shutil
import zipfile
import zlib
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory

from taxastream.errors import UserError
from taxastream.sources.files import find_files

MAX_NESTING_DEPTH = 2
"""A zip may contain zips, but those may not."""
_TEMPORARY_PREFIX = "taxastream-"


@dataclass(frozen=True, kw_only=True)
class ArchiveLimits:
    max_file_count: int = 2_000_000
    max_extracted_bytes: int = 100 * 2**30
    max_expansion_ratio: int = 50
    ratio_exempt_bytes: int = 256 * 2**20
    """Any zip may expand to this size, whatever its ratio."""


DEFAULT_ARCHIVE_LIMITS = ArchiveLimits()


class ArchiveExtractor:
    """Extracts `outer_archive` and the zips inside it, which all share one size budget."""

    def __init__(self, outer_archive: Path, limits: ArchiveLimits = DEFAULT_ARCHIVE_LIMITS) -> None:
        self._max_file_count = limits.max_file_count
        ratio_limit_bytes = limits.max_expansion_ratio * outer_archive.stat().st_size
        self._remaining_bytes = min(
            limits.max_extracted_bytes, max(limits.ratio_exempt_bytes, ratio_limit_bytes)
        )

    @contextmanager
    def extract_temporarily(self, archive_path: Path) -> Generator[Path]:
        """Yield a directory with the archive's files, and delete it on exit."""
        with TemporaryDirectory(prefix=_TEMPORARY_PREFIX) as directory_name:
            output_directory = Path(directory_name).resolve()
            try:
                with zipfile.ZipFile(archive_path) as archive:
                    _check_member_paths(archive_path, archive.infolist())
                    self._reserve_space(archive_path, archive.infolist(), output_directory)
                    _extract_members(archive, output_directory, archive_path.stat().st_mtime_ns)
            except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
                raise UserError(
                    f"{archive_path} cannot be extracted: {error}. Copy it again, "
                    "or extract it yourself and pass the directory."
                ) from error
            yield output_directory

    def _reserve_space(
        self, archive_path: Path, members: list[zipfile.ZipInfo], output_directory: Path
    ) -> None:
        """Deduct the size of `members` from the budget, or raise UserError if they do not fit."""
        # zipfile reads no more than the size that a member declares, so this sum can be trusted.
        size_bytes = sum(member.file_size for member in members)
        if size_bytes > self._remaining_bytes or len(members) > self._max_file_count:
            raise UserError(
                f"{archive_path} would expand to {size_bytes >> 20:,} MB in {len(members):,} files, which "
                f"exceeds the limit of {self._remaining_bytes >> 20:,} MB and {self._max_file_count:,} "
                "files. If you trust it, extract it yourself and pass the directory."
            )
        if size_bytes > shutil.disk_usage(output_directory).free:
            raise UserError(
                f"{archive_path} needs {size_bytes >> 20:,} MB in {output_directory.parent}. "
                "Set TMPDIR to a directory with enough free space."
            )
        self._remaining_bytes -= size_bytes


def is_archive(file: Path) -> bool:
    return file.suffix.lower() == ".zip"


def extract_and_list_files(path: Path) -> list[Path]:
    """List a directory, or a zip with its nested zips. Extracted files remain until the process exits."""
    if path.is_dir():
        return find_files([path])
    [outer_archive] = find_files([path])
    extractor = ArchiveExtractor(outer_archive)
    files = [path]
    for _ in range(MAX_NESTING_DEPTH):
        archive_paths = [file for file in files if is_archive(file)]
        files = [file for file in files if not is_archive(file)]
        for archive_path in archive_paths:
            directory = _get_process_exit_stack().enter_context(extractor.extract_temporarily(archive_path))
            files += find_files([directory])
    return files


def write_temporary_file(data: bytes, suffix: str) -> Path:
    """Write a file that is named by its content hash and remains until the process exits."""
    file = _get_process_temporary_directory() / (hashlib.sha256(data).hexdigest()[:32] + suffix)
    file.write_bytes(data)
    # With a fixed modification time, a resumed training run sees the file as unchanged.
    os.utime(file, (0, 0))
    return file


@cache
def _get_process_temporary_directory() -> Path:
    return Path(_get_process_exit_stack().enter_context(TemporaryDirectory(prefix=_TEMPORARY_PREFIX)))


@cache
def _get_process_exit_stack() -> ExitStack:
    exit_stack = ExitStack()
    atexit.register(exit_stack.close)
    return exit_stack


def _check_member_paths(archive_path: Path, members: list[zipfile.ZipInfo]) -> None:
    for member in members:
        member_path = PureWindowsPath(member.filename)
        if member_path.anchor or ".." in member_path.parts:
            raise UserError(
                f"{archive_path} contains {member.filename!r}, a path outside the archive. "
                "Create the zip again with relative paths."
            )


def _extract_members(archive: zipfile.ZipFile, output_directory: Path, modified_ns: int) -> None:
    for member in archive.infolist():
        if member.is_dir():
            continue
        output_path = output_directory.joinpath(*PureWindowsPath(member.filename).parts)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        with archive.open(member) as member_stream, output_path.open("xb") as output_stream:
            shutil.copyfileobj(member_stream, output_stream)
        os.utime(output_path, ns=(modified_ns, modified_ns))
