"""Lists and registers model versions, and tracks the current version of each model name."""

import secrets
import shutil
from collections.abc import Container, Generator, Iterable, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

from filelock import FileLock

from taxastream.core.atomic_io import sync_file
from taxastream.core.names import format_model_option
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.models.layout import POINTER_FILE_NAME, ModelVersion, parse_pointer, serialize_pointer
from taxastream.models.manifest import Manifest
from taxastream.models.stores import open_model_store
from taxastream.models.verification import find_model_problems
from taxastream.storage.file_store import FileStore

_VERSION_TIME_FORMAT = "%Y%m%d-%H%M%S"


class NoModelError(UserError):
    """A model name has no current version."""


def generate_version(earlier_versions: Iterable[str] = ()) -> str:
    """Return a version that sorts after `earlier_versions`, even if the system clock has stepped back."""
    version_time = datetime.now(UTC)
    for version in earlier_versions:
        time_text = version.rpartition("-")[0]
        with suppress(ValueError):
            earlier_time = datetime.strptime(time_text, _VERSION_TIME_FORMAT).replace(tzinfo=UTC)
            version_time = max(version_time, earlier_time + timedelta(seconds=1))
    return f"{version_time:{_VERSION_TIME_FORMAT}}-{secrets.token_hex(2)}"


@contextmanager
def create_draft(workspace: Workspace) -> Generator[ModelVersion]:
    """Yield the empty directory of a new version. It is deleted on exit, unless it has been registered."""
    earlier_versions = [model.version for model in ModelRegistry(workspace).list_models()]
    draft = ModelVersion(workspace.root / "runs" / generate_version(earlier_versions))
    draft.path.mkdir(parents=True)
    try:
        yield draft
    finally:
        if draft.path.exists():
            shutil.rmtree(draft.path)
            shutil.rmtree(workspace.cache / "compiled" / draft.version, ignore_errors=True)


class ModelRegistry:
    """The model versions of a workspace.

    With S3 storage, `list_models` and `find_model` download only manifests. Call `fetch_files` before
    reading any other file of their results.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._location = workspace.models
        self._store = open_model_store(workspace)

    def list_models(self) -> list[ModelVersion]:
        """List every version, sorted by model name and then by version."""
        return [ModelVersion(directory) for directory in self._store.list_version_directories()]

    def list_model_names(self) -> list[str]:
        return sorted({model.model_name for model in self.list_models()})

    def list_versions(self, model_name: str) -> list[str]:
        return [model.version for model in self.list_models() if model.model_name == model_name]

    def load_manifests(self, versions: Container[str] | None = None) -> dict[str, Manifest]:
        """Return the manifests by version: all of them, or the registered ones among `versions`."""
        return {
            model.version: model.manifest
            for model in self.list_models()
            if versions is None or model.version in versions
        }

    def find_model(self, version: str) -> ModelVersion:
        """Return the model with this version under any model name, or raise `UserError`."""
        for model in self.list_models():
            if model.version == version:
                return model
        raise UserError(
            f"No model version {version!r} in {self._location}. "
            "Run `taxastream models list` to see the versions."
        )

    def fetch_files(self, model: ModelVersion) -> ModelVersion:
        """Make all files of `model` available locally, and return it."""
        self._store.fetch_version(f"{model.model_name}/{model.version}")
        return model

    def get_current_version(self, model_name: str) -> str | None:
        promoted_versions = self._read_pointer(model_name)
        return promoted_versions[0] if promoted_versions else None

    def get_current_model(self, model_name: str) -> ModelVersion:
        """Return the current version with all its files, or raise `NoModelError`."""
        version = self.get_current_version(model_name)
        if version is None:
            raise NoModelError(self._describe_missing_model(model_name))
        return self.fetch_files(ModelVersion(self._store.local_root / model_name / version))

    def fetch_selected_model(self, model_name: str, version: str | None) -> ModelVersion:
        """Return `version` if it is given, and otherwise the current version of `model_name`."""
        return self.fetch_files(self.find_model(version)) if version else self.get_current_model(model_name)

    def register_model(self, draft: ModelVersion, model_name: str) -> ModelVersion:
        """Move a complete `draft` into the registry atomically.

        The first version of `model_name` that is better than chance becomes current.
        """
        is_at_chance_level = draft.manifest.is_at_chance_level()
        for path in draft.path.iterdir():
            sync_file(path)
        self._store.add_version(draft.path, f"{model_name}/{draft.version}")
        with self._create_pointer_lock(model_name):
            if not self._read_pointer(model_name) and not is_at_chance_level:
                self._write_pointer(model_name, [draft.version])
        return ModelVersion(self._store.local_root / model_name / draft.version)

    def promote_model(self, model: ModelVersion) -> None:
        """Make `model` the current version of its model name, if its files are intact."""
        # Parsing the manifest keeps a version that this release cannot read from becoming current.
        new_version = model.manifest.version
        self.check_files_intact(model)
        with self._create_pointer_lock(model.model_name):
            promoted_versions = self._read_pointer(model.model_name)
            other_versions = [version for version in promoted_versions if version != new_version]
            self._write_pointer(model.model_name, [new_version, *other_versions])

    def roll_back_model(self, model_name: str) -> ModelVersion:
        """Make the previously current version current again, and return it."""
        if model_name in self.list_model_names():
            with self._create_pointer_lock(model_name):
                earlier_versions = self._read_pointer(model_name)[1:]
                if earlier_versions:
                    model = self.find_model(earlier_versions[0])
                    self.check_files_intact(model)
                    self._write_pointer(model_name, [model.manifest.version, *earlier_versions[1:]])
                    return model
        raise UserError(
            f"Model {model_name!r} has no earlier version to roll back to. "
            "Run `taxastream models list` to see the versions."
        )

    def check_files_intact(self, model: ModelVersion) -> None:
        """Raise `UserError` if a stored file of `model` is missing or damaged."""
        version_path = f"{model.model_name}/{model.version}"
        problems = find_model_problems(FileStore(self._location), version_path, should_compare_checksums=True)
        if problems:
            raise UserError(
                f"{self._location}/{version_path} cannot become current: {'; '.join(problems)}. "
                "Restore it from a backup, or choose another version."
            )

    def _describe_missing_model(self, model_name: str) -> str:
        if versions := self.list_versions(model_name):
            return (
                f"Model {model_name!r} has no current version in {self._location}. `taxastream models list` "
                f"shows the scores. Train a better one, or run `taxastream models promote {versions[-1]}`."
            )
        model_option = format_model_option(model_name)
        return (
            f"No model named {model_name!r} in {self._location}. "
            f"Run `taxastream train DATA{model_option}` or `taxastream models import SOURCE{model_option}` "
            "first, or check --workspace and --model."
        )

    def _create_pointer_lock(self, model_name: str) -> FileLock:
        return FileLock(self._store.local_root / model_name / ".lock")

    def _read_pointer(self, model_name: str) -> list[str]:
        """Return the current version of `model_name`, followed by its predecessors."""
        pointer_path = f"{model_name}/{POINTER_FILE_NAME}"
        return parse_pointer(self._store.read_file(pointer_path) or b"", f"{self._location}/{pointer_path}")

    def _write_pointer(self, model_name: str, versions: Sequence[str]) -> None:
        self._store.write_file(f"{model_name}/{POINTER_FILE_NAME}", serialize_pointer(versions))
