"""Where the registry keeps its files: a local directory, or an S3 bucket with a local cache."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from taxastream.core.atomic_io import write_atomically
from taxastream.core.workspace import Workspace
from taxastream.models.layout import MANIFEST_FILE_NAME
from taxastream.storage.file_store import FileStore

_MANIFEST_PATTERN = f"*/*/{MANIFEST_FILE_NAME}"


class ModelStore(Protocol):
    """Paths are relative to `models/`: `NAME/current` for a pointer, `NAME/VERSION` for a version."""

    local_root: Path
    """The local directory under which the versions' files are read."""

    def list_version_directories(self) -> list[Path]:
        """List the versions' directories under `local_root`, sorted. Each holds at least its manifest."""

    def fetch_version(self, version_path: str) -> None:
        """Make all files of a version available under `local_root`."""

    def add_version(self, draft_directory: Path, version_path: str) -> None:
        """Move `draft_directory` into the store. No reader sees an incomplete version."""

    def read_file(self, relative_path: str) -> bytes | None:
        """Return the file's content, never a cached copy, or None if it does not exist."""

    def write_file(self, relative_path: str, content: bytes) -> None:
        """Replace the file atomically."""


def open_model_store(workspace: Workspace) -> ModelStore:
    if isinstance(workspace.models, Path):
        return LocalModelStore(workspace.models)
    return S3ModelStore(workspace.models, workspace.cache / "models")


class LocalModelStore:
    def __init__(self, local_root: Path) -> None:
        self.local_root = local_root

    def list_version_directories(self) -> list[Path]:
        return [manifest_path.parent for manifest_path in sorted(self.local_root.glob(_MANIFEST_PATTERN))]

    def fetch_version(self, version_path: str) -> None:
        """Do nothing: the files are already local."""

    def add_version(self, draft_directory: Path, version_path: str) -> None:
        version_directory = self.local_root / version_path
        version_directory.parent.mkdir(parents=True, exist_ok=True)
        draft_directory.rename(version_directory)

    def read_file(self, relative_path: str) -> bytes | None:
        path = self.local_root / relative_path
        return path.read_bytes() if path.exists() else None

    def write_file(self, relative_path: str, content: bytes) -> None:
        write_atomically(self.local_root / relative_path, content)


class S3ModelStore:
    """The bucket is authoritative. A version is copied under `local_root` when it is first used."""

    def __init__(self, uri: str, local_root: Path) -> None:
        self.local_root = local_root
        self._bucket = FileStore(uri)
        self._fetched_version_paths: set[str] = set()

    def list_version_directories(self) -> list[Path]:
        manifest_sizes = {
            path: size_bytes
            for path, size_bytes in self._bucket.list_tree("").items()
            if Path(path).full_match(_MANIFEST_PATTERN)
        }
        self._download_stale_files(manifest_sizes)
        return [(self.local_root / path).parent for path in sorted(manifest_sizes)]

    def fetch_version(self, version_path: str) -> None:
        """Compare the cached copy with the bucket once per instance, so that a truncated file is replaced."""
        if version_path in self._fetched_version_paths:
            return
        file_sizes = self._bucket.list_tree(version_path)
        if f"{version_path}/{MANIFEST_FILE_NAME}" in file_sizes:
            self._download_stale_files(file_sizes)
            self._fetched_version_paths.add(version_path)

    def add_version(self, draft_directory: Path, version_path: str) -> None:
        # A version is visible as soon as its manifest exists, so the manifest is uploaded last.
        for path in sorted(draft_directory.iterdir(), key=lambda path: path.name == MANIFEST_FILE_NAME):
            self.write_file(f"{version_path}/{path.name}", path.read_bytes())
        LocalModelStore(self.local_root).add_version(draft_directory, version_path)

    def read_file(self, relative_path: str) -> bytes | None:
        return self._bucket.read_bytes(relative_path)

    def write_file(self, relative_path: str, content: bytes) -> None:
        self._bucket.write_bytes(relative_path, content)

    def _download_stale_files(self, sizes_by_path: Mapping[str, int]) -> None:
        """Download each file whose cached copy is absent or has another size in bytes."""
        for relative_path, size_bytes in sizes_by_path.items():
            cached_path = self.local_root / relative_path
            if not cached_path.exists() or cached_path.stat().st_size != size_bytes:
                self._bucket.download_file(relative_path, cached_path)
