"""The local directory that receives a backup. Every file in it appears complete or not at all."""

from dataclasses import dataclass
from pathlib import Path

from taxastream.core.atomic_io import write_atomically
from taxastream.storage.file_store import FileStore


@dataclass
class BackupDirectory:
    """Counts what one backup run changes below `root`."""

    root: Path
    copied_file_count: int = 0
    copied_byte_count: int = 0
    deleted_file_count: int = 0

    def copy_file(self, source_store: FileStore, source_path: str, destination: Path) -> None:
        source_store.download_file(source_path, destination)
        self.copied_file_count += 1
        self.copied_byte_count += destination.stat().st_size

    def copy_immutable_files(
        self, source_store: FileStore, source_directory: str, destination: Path
    ) -> list[str]:
        """Copy each file that `destination` lacks or has in another size. Return all source file names."""
        source_files = source_store.list_files(source_directory)
        file_names = [name for name in source_files if not name.startswith(".")]
        existing_files = FileStore(destination).list_files("")
        for name in file_names:
            if name not in existing_files or existing_files[name].size_bytes != source_files[name].size_bytes:
                self.copy_file(source_store, f"{source_directory}/{name}", destination / name)
        return file_names

    def write_if_changed(self, destination: Path, content: bytes) -> None:
        if destination.exists() and destination.read_bytes() == content:
            return
        destination.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(destination, content)
        self.copied_file_count += 1
        self.copied_byte_count += len(content)

    def delete_file(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        self.deleted_file_count += 1
