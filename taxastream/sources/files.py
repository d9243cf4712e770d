"""Lists, locates and reads users' files. Nothing here modifies them."""

import gzip
import json
import os
import re
import stat
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

from taxastream.core.text_files import read_limited_bytes
from taxastream.domain.records import MAX_IMAGE_BYTES, UNREAD_VIDEO_REASON, ImageRecord, ReadFailure
from taxastream.errors import BadImageError, UserError

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp"}
VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".avi", ".mov", ".mkv", ".webm", ".wmv", ".asf"),
    *(".mts", ".m2ts", ".mpg", ".mpeg", ".3gp", ".h264", ".tlv"),
}
OTHER_IMAGE_SUFFIXES = {
    *(".jfif", ".jpe", ".heic", ".heif", ".webp", ".avif", ".jxl", ".jp2"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".rw2", ".raf"),
}
_SYSTEM_NAMES = {
    "thumbs.db",
    "desktop.ini",
    "__macosx",
    "system volume information",
    "$recycle.bin",
    "lost+found",
    "@eadir",
}
# An absolute path, a drive letter, or a `..` component.
_PATH_TRAVERSAL = re.compile(r"^[/\\]|^.:|(^|[/\\])\.\.($|[/\\])")
_MAX_JSON_BYTES = 2**30
_HEAD_BYTES = 2**16
_MAX_CODE_POINT = "\U0010ffff"


class FileListing:
    """The files at and below `paths`, in name order within each directory, without system files."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.files: list[Path] = []
        self.directory_errors: list[str] = []
        """`DIRECTORY: CAUSE` for each directory that cannot be listed."""
        self._visited_directories: set[Path] = set()
        for path in paths:
            if path.is_dir():
                self.files += self._walk_directory(path.resolve())
            elif path.is_file():
                self.files.append(resolve_parent(path))
            else:
                raise UserError(f"There is no file or directory at {path}. Check the path.")

    def _walk_directory(self, directory: Path) -> Iterator[Path]:
        # Symbolic links are followed, so they can form cycles.
        resolved_directory = directory.resolve()
        if resolved_directory in self._visited_directories:
            return
        self._visited_directories.add(resolved_directory)
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except FileNotFoundError:  # An instrument can rename a directory during the walk.
            return
        except OSError as error:
            self.directory_errors.append(f"{directory}: {error.strerror}")
            return
        for entry in entries:
            if is_system_name(entry.name):
                continue
            # `entry.is_dir()` and `entry.is_file()` raise for a link that points to itself.
            is_link = entry.is_symlink()
            is_directory = os.path.isdir(entry) if is_link else entry.is_dir()  # noqa: PTH112
            if is_directory:
                yield from self._walk_directory(directory / entry.name)
            elif is_link or entry.is_file():
                yield directory / entry.name


def find_files(paths: Sequence[Path]) -> list[Path]:
    """List the files at and below `paths`. Raise UserError if a directory cannot be listed."""
    listing = FileListing(paths)
    if listing.directory_errors:
        raise UserError(f"Cannot list {listing.directory_errors[0]}. Check its permissions.")
    return listing.files


def find_images(directory: Path) -> list[Path]:
    return [file for file in find_files([directory]) if file.suffix.lower() in IMAGE_SUFFIXES]


def is_system_name(name: str) -> bool:
    """Return whether a file or directory is hidden, or belongs to an operating system or a file server."""
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def resolve_parent(file: Path) -> Path:
    """Return the absolute path of `file`, keeping its own name even if it is a symbolic link."""
    return file.parent.resolve() / file.name


def find_file(directory: Path, path_text: str) -> Path | None:
    """Find a file by a path from another system, with either separator and either Unicode normal form."""
    posix_path = path_text.replace("\\", "/")
    normalized_paths = (unicodedata.normalize(form, posix_path) for form in ("NFC", "NFD"))
    candidates = map(directory.joinpath, chain([posix_path], normalized_paths))
    return next(filter(os.path.isfile, candidates), None)


def find_file_within(directory: Path, relative_path: str) -> Path | None:
    """Like `find_file`, for a path from an untrusted table. Return None if it could leave `directory`."""
    return None if _PATH_TRAVERSAL.search(relative_path) else find_file(directory, relative_path)


def normalize_path(path: str) -> str:
    """Return `path` case-folded, in Unicode NFC, with `/` as the separator and without a leading one."""
    return unicodedata.normalize("NFC", path).replace("\\", "/").lstrip("/").casefold()


class PathIndex[Item]:
    """Looks up items by the trailing components of their paths, ignoring letter case and separator style."""

    def __init__(self, items: Iterable[tuple[str, Item]]) -> None:
        # Reversed paths with a common suffix are adjacent when sorted, however often a file name repeats.
        self._entries = sorted(((_reverse_path(path), item) for path, item in items), key=itemgetter(0))

    def find_by_suffix(self, relative_path: str) -> list[Item]:
        """Return each item that has a path ending in `relative_path` once, even if it has several."""
        key_prefix = _reverse_path(relative_path)
        start_index = bisect_left(self._entries, key_prefix, key=itemgetter(0))
        end_index = bisect_left(self._entries, key_prefix + _MAX_CODE_POINT, key=itemgetter(0))
        return list({id(item): item for _, item in self._entries[start_index:end_index]}.values())


def _reverse_path(path: str) -> str:
    # The final separator restricts a match to whole components.
    return normalize_path(path)[::-1] + "/"


def read_file_head(file: Path) -> str:
    """Return the start of a text file, for matching ASCII keywords in any encoding, or "" if unreadable."""
    if not file.is_file():  # Opening a named pipe would block.
        return ""
    open_file = gzip.open if file.suffix.lower() == ".gz" else open
    try:
        with open_file(file, "rb") as stream:
            return stream.read(_HEAD_BYTES).replace(b"\0", b"").decode("latin-1")
    except OSError, EOFError:
        return ""


def read_json(file: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(read_limited_bytes(file, _MAX_JSON_BYTES), object_hook=object_hook)
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON: {error}. Check that the copy is complete.") from error
    except ValueError as error:
        raise UserError(f"{file} contains an invalid value: {error}. Write the file again.") from error
    except MemoryError as error:
        raise UserError(f"{file} does not fit in the free memory. Split it into several files.") from error


def format_source(path: Path) -> str:
    """Return `path` as a record's `source`, escaping bytes that are not UTF-8 and so cannot be stored."""
    return os.fsencode(path).decode(errors="backslashreplace")


def read_image_file(path: Path, deployment: str) -> ImageRecord | ReadFailure:
    """Read a file's bytes into a record, without decoding them."""
    source = format_source(path)
    if path.suffix.lower() in VIDEO_SUFFIXES:
        return ReadFailure(deployment, source, reason=UNREAD_VIDEO_REASON)
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            reason = "it is not a regular file"
        elif status.st_size > MAX_IMAGE_BYTES:
            reason = f"the file is larger than the limit of {MAX_IMAGE_BYTES >> 20} MB"
        else:
            return ImageRecord(deployment, source, path.read_bytes())
    except OSError as error:
        reason = f"the file cannot be read: {error.strerror}"
    return ReadFailure(deployment, source, reason=reason)


def read_image_bytes(path: Path) -> bytes:
    """Return the file's content, or raise `BadImageError`."""
    record = read_image_file(path, deployment="")
    if isinstance(record, ReadFailure):
        raise BadImageError(record.reason)
    return record.data
