"""Our own export: a zip of one model version's manifest and tensors, with no image, path or image hash."""

import io
import re
import shutil
import zipfile
from pathlib import Path

from taxastream.errors import UserError
from taxastream.models.layout import MANIFEST_FILE_NAME, ModelVersion, list_tensor_file_names
from taxastream.models.manifest import MODEL_FORMAT, DamagedManifestError, parse_manifest, remove_local_paths
from taxastream.models.verification import check_local_files, describe_local_problems
from taxastream.sources.archives import ArchiveExtractor
from taxastream.storage.file_store import FileStore

_README_TEXT = "A taxastream model. Use it with: taxastream models import FILE\n"
# A version becomes the name of a directory.
_VERSION_PATTERN = re.compile(r"[0-9A-Za-z][\w-]{0,63}", re.ASCII)
_ENTRY_MODE = 0o644


def build_archive_signature() -> bytes:
    """Return the bytes with which every export starts: its first entry, which is constant."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        _write_readme(archive)
        return buffer.getvalue()


def write_archive(model: ModelVersion, archive_path: Path) -> None:
    """Write `model`, whose files are local, to `archive_path`. Equal versions give equal bytes."""
    check_local_files(model)
    store = FileStore(model.path)
    tensor_file_names = list_tensor_file_names(model.manifest)
    # A model of release 0.1.0 has paths in its manifest, and no checksums.
    shared_fields = {
        "format": MODEL_FORMAT,
        "training": remove_local_paths(model.manifest.training),
        "checksums": model.manifest.checksums
        or {name: store.compute_sha256(name) for name in tensor_file_names},
    }
    manifest_text = model.manifest.model_copy(update=shared_fields).model_dump_json(indent=1)
    with zipfile.ZipFile(archive_path, "x") as archive:
        _write_readme(archive)
        archive.writestr(_create_entry(MANIFEST_FILE_NAME), manifest_text)
        for file_name in tensor_file_names:
            with (
                (model.path / file_name).open("rb") as tensor_file,
                archive.open(_create_entry(file_name), "w", force_zip64=True) as entry_stream,
            ):
                shutil.copyfileobj(tensor_file, entry_stream)


def is_exported_file(path: Path) -> bool:
    """Recognize an export by its content, since its name is the user's choice."""
    signature = build_archive_signature()
    with path.open("rb") as file:
        return file.read(len(signature)) == signature


def extract_model_file(path: Path, output_directory: Path) -> ModelVersion:
    """Extract the export at `path` to `output_directory/VERSION`, and verify it."""
    if not zipfile.is_zipfile(path):
        raise _create_foreign_file_error(path)
    with ArchiveExtractor(path).extract_temporarily(path) as directory:
        if not (directory / MANIFEST_FILE_NAME).is_file():
            raise _create_foreign_file_error(path)
        return copy_exported_model(directory, output_directory, source_path=path)


def copy_exported_model(directory: Path, output_directory: Path, *, source_path: Path) -> ModelVersion:
    """Copy `directory` to `output_directory/VERSION` and verify it. Errors name `source_path`."""
    remedy = "Copy the file again, or ask for a new `taxastream models export`."
    try:
        manifest = parse_manifest((directory / MANIFEST_FILE_NAME).read_bytes(), source_path)
    except DamagedManifestError as error:
        raise UserError(f"{source_path} has no valid taxastream {MANIFEST_FILE_NAME}. {remedy}") from error
    if not _VERSION_PATTERN.fullmatch(manifest.version):
        raise UserError(f"{source_path} has the invalid version {manifest.version!r}. {remedy}")

    model = ModelVersion(output_directory / manifest.version)
    model.path.mkdir(parents=True)
    for file_name in [MANIFEST_FILE_NAME, *list_tensor_file_names(manifest)]:
        if (directory / file_name).is_file():
            shutil.copyfile(directory / file_name, model.path / file_name)
    model.write_content_hashes({"train": [], "validation": []})
    if problems := describe_local_problems(model):
        raise UserError(f"{source_path} is damaged: {problems}. {remedy}")
    # `retrain` would read the directories that a manifest names, which are those of another machine.
    if manifest.has_local_paths():
        model.write_manifest(manifest.model_copy(update={"training": remove_local_paths(manifest.training)}))
    for index, member in enumerate(manifest.members):
        if member.is_onnx:
            from taxastream.exchange.onnx_graphs import check_self_contained

            check_self_contained(model.get_graph_path(index), str(source_path))
    return model


def _create_foreign_file_error(path: Path) -> UserError:
    return UserError(
        f"{path} is not a complete file of `taxastream models export`. If it is another tool's model, "
        "run `taxastream models import` on it first."
    )


def _write_readme(archive: zipfile.ZipFile) -> None:
    archive.writestr(_create_entry("README.txt"), _README_TEXT)


def _create_entry(file_name: str) -> zipfile.ZipInfo:
    """Return an uncompressed entry with a constant time: weights hardly compress."""
    entry = zipfile.ZipInfo(file_name)
    entry.external_attr = _ENTRY_MODE << 16
    return entry
