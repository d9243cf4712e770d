"""Checks the files of each model version against its manifest."""

import json
from pathlib import PurePosixPath

from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.models.layout import (
    CHECK_IMAGES_FILE_NAME,
    CONTENT_HASHES_FILE_NAME,
    MANIFEST_FILE_NAME,
    POINTER_FILE_NAME,
    ModelVersion,
    list_tensor_file_names,
    parse_pointer,
)
from taxastream.models.manifest import DamagedManifestError, parse_manifest
from taxastream.storage.file_store import FileStore
from taxastream.storage.findings import Finding, FindingStatus

_HEADER_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000


def verify_models(workspace: Workspace) -> list[Finding]:
    """Return a finding for each stored version, and for each pointer file that names no existing version."""
    store = FileStore(workspace.models)
    findings = []
    for model_name in store.list_directories(""):
        versions = store.list_directories(model_name)
        pointer_path = f"{model_name}/{POINTER_FILE_NAME}"
        pointer = store.read_bytes(pointer_path)
        promoted_versions = parse_pointer(pointer or b"", f"{workspace.models}/{pointer_path}")
        current_version = promoted_versions[0] if promoted_versions else None
        if pointer is not None and current_version not in versions:
            target = f"the missing version {current_version!r}" if current_version else "no version"
            detail = f"it names {target}. Restore it, or choose a version with `taxastream models promote`."
            findings.append(Finding(f"models/{pointer_path}", FindingStatus.DAMAGED, detail))
        for version in versions:
            was_promoted = version in promoted_versions
            findings.append(_verify_version(store, f"{model_name}/{version}", was_promoted=was_promoted))
    return findings


def find_model_problems(store: FileStore, version_path: str, *, should_compare_checksums: bool) -> list[str]:
    """Describe each file of the version at `version_path` that is missing or damaged."""
    manifest_path = f"{version_path}/{MANIFEST_FILE_NAME}"
    manifest_content = store.read_bytes(manifest_path)
    if manifest_content is None:
        return [f"{MANIFEST_FILE_NAME} is missing"]
    try:
        manifest = parse_manifest(manifest_content, f"{store.location}/{manifest_path}")
    except DamagedManifestError as error:
        return [error.cause]
    except UserError as error:
        return [str(error).rstrip(".")]

    problems = []
    if manifest.version != PurePosixPath(version_path).name:
        problems.append(f"{MANIFEST_FILE_NAME} describes the version {manifest.version}")
    file_statuses = store.list_files(version_path)
    tensor_file_names = list_tensor_file_names(manifest)
    if CHECK_IMAGES_FILE_NAME in file_statuses:
        tensor_file_names.append(CHECK_IMAGES_FILE_NAME)
    for file_name in tensor_file_names:
        path = f"{version_path}/{file_name}"
        # Only its checksum shows that an ONNX file is complete.
        is_onnx = file_name.endswith(".onnx")
        expected_checksum = manifest.checksums.get(file_name) if should_compare_checksums or is_onnx else None
        if file_name not in file_statuses:
            problems.append(f"{file_name} is missing")
        elif not is_onnx and not _is_complete_safetensors_file(
            store, path, file_statuses[file_name].size_bytes
        ):
            problems.append(f"{file_name} is truncated or not a safetensors file")
        elif expected_checksum and store.compute_sha256(path) != expected_checksum:
            problems.append(f"{file_name} does not match its checksum in {MANIFEST_FILE_NAME}")
    try:
        json.loads(store.read_bytes(f"{version_path}/{CONTENT_HASHES_FILE_NAME}") or b"")
    except ValueError:
        problems.append(f"{CONTENT_HASHES_FILE_NAME} is missing or damaged")
    return problems


def describe_local_problems(model: ModelVersion) -> str:
    """Describe the missing or damaged files in the directory of `model`, or return "" if there are none."""
    store = FileStore(model.path.parent)
    return "; ".join(find_model_problems(store, model.version, should_compare_checksums=True))


def check_local_files(model: ModelVersion) -> None:
    """Call this before copying the files of `model`, so that no damaged one gets a valid checksum."""
    if problems := describe_local_problems(model):
        raise UserError(f"{model.path} is damaged: {problems}. Restore it from a backup.")


def _verify_version(store: FileStore, version_path: str, *, was_promoted: bool) -> Finding:
    subject = f"models/{version_path}"
    file_names = store.list_names(version_path)
    has_weights = any(name.endswith((".safetensors", ".onnx")) for name in file_names)
    # A version is uploaded to S3 file by file, with its manifest last, but moved into a directory at once.
    must_have_manifest = was_promoted or (store.is_local and has_weights)
    if MANIFEST_FILE_NAME not in file_names and not must_have_manifest:
        detail = f"it has no {MANIFEST_FILE_NAME}, so it is not a model version yet."
        return Finding(subject, FindingStatus.NOTICE, detail)
    problems = find_model_problems(store, version_path, should_compare_checksums=True)
    if problems:
        return Finding(subject, FindingStatus.DAMAGED, f"{'; '.join(problems)}. Restore it from a backup.")
    manifest = parse_manifest(store.read_bytes(f"{version_path}/{MANIFEST_FILE_NAME}") or b"", subject)
    if CHECK_IMAGES_FILE_NAME in file_names or manifest.has_local_paths():
        detail = "it holds training images or paths. Share it with `taxastream models export`."
        return Finding(subject, FindingStatus.NOTICE, detail)
    member_count = len(manifest.members)
    return Finding(subject, FindingStatus.OK, "1 member" if member_count == 1 else f"{member_count} members")


def _is_complete_safetensors_file(store: FileStore, path: str, size_bytes: int) -> bool:
    """Check the layout: a header length, a JSON header with each tensor's offsets, and that much data."""
    if size_bytes < _HEADER_LENGTH_BYTES:
        return False
    with store.open_file(path) as file:
        header_bytes = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
        if not 0 < header_bytes <= min(size_bytes - _HEADER_LENGTH_BYTES, _MAX_HEADER_BYTES):
            return False
        encoded_header = file.read(header_bytes)
    try:
        header = json.loads(encoded_header)
        data_bytes = max(entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__")
        return size_bytes == _HEADER_LENGTH_BYTES + header_bytes + data_bytes
    except ValueError, LookupError, TypeError, AttributeError:
        return False
