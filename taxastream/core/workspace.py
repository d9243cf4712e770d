"""The directory that holds one installation's settings, models and tables."""

from dataclasses import dataclass
from pathlib import Path

from taxastream.core.settings import Settings
from taxastream.core.toml_files import StrictModel, read_toml
from taxastream.errors import UserError

SETTINGS_FILE = "taxastream.toml"
TRAINING_RECORDS_DIRECTORY = "training-records"

StorageLocation = Path | str
"""A local directory, or an s3:// URL."""


@dataclass(frozen=True)
class Workspace:
    root: Path
    settings: Settings

    @classmethod
    def open(cls, root: Path) -> Workspace:
        """Read the settings in `root`. The directory is created only when something is written to it."""
        root = root.expanduser().resolve()
        if root.exists() and not root.is_dir():
            raise UserError(f"The workspace {root} is a file. Pass a directory as --workspace.")
        settings_path = root / SETTINGS_FILE
        if not settings_path.exists():
            return cls(root, Settings())
        settings = read_toml(settings_path, Settings, "docs/settings.md")
        resolved_sections = {
            "kafka": _resolve_relative_paths(settings.kafka, root),
            "retrain": _resolve_relative_paths(settings.retrain, root),
        }
        return cls(root, settings.model_copy(update=resolved_sections))

    @property
    def models(self) -> StorageLocation:
        return self._get_storage_location("models")

    @property
    def tables(self) -> StorageLocation:
        return self._get_storage_location("tables")

    @property
    def training_records(self) -> StorageLocation:
        """Holds the images and paths of each model version, which are not shared with the model."""
        return self._get_storage_location(TRAINING_RECORDS_DIRECTORY)

    @property
    def cache(self) -> Path:
        """Holds only files that can be rebuilt."""
        return self.root / "cache"

    def _get_storage_location(self, directory_name: str) -> StorageLocation:
        storage_url = self.settings.storage
        if storage_url:
            return f"{storage_url.rstrip('/')}/{directory_name}"
        return self.root / directory_name


def _resolve_relative_paths(section: StrictModel, root: Path) -> StrictModel:
    paths = {key: root / value.expanduser() for key, value in section if isinstance(value, Path)}
    return section.model_copy(update=paths)
