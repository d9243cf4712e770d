"""The files under `models/`: a directory `NAME/VERSION/` per version, and a pointer file `NAME/current`."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from taxastream.errors import UserError, check_format_version
from taxastream.models.manifest import Manifest, parse_manifest
from taxastream.storage.file_store import FileStore

MANIFEST_FILE_NAME = "manifest.json"
CONTENT_HASHES_FILE_NAME = "content-hashes.json"
CHECK_IMAGES_FILE_NAME = "check-images.safetensors"
POINTER_FILE_NAME = "current"
CLASS_SET_PREFIX = "class:"
_FULL_SCORER_FILE_NAME = "known-classes.safetensors"
_FIRST_TIER_SCORER_FILE_NAME = "quorum-classes.safetensors"
_POINTER_FORMAT = 1


@dataclass(frozen=True)
class ModelVersion:
    """The local directory of one immutable model version. With S3 storage, it is the cached copy."""

    path: Path

    @property
    def version(self) -> str:
        return self.path.name

    @property
    def model_name(self) -> str:
        return self.path.parent.name

    @property
    def manifest_path(self) -> Path:
        return self.path / MANIFEST_FILE_NAME

    @property
    def content_hashes_path(self) -> Path:
        return self.path / CONTENT_HASHES_FILE_NAME

    @property
    def full_scorer_path(self) -> Path:
        """The tensors of the full ensemble's `MahalanobisScorer`."""
        return self.path / _FULL_SCORER_FILE_NAME

    @property
    def first_tier_scorer_path(self) -> Path:
        """The tensors of the first tier's `MahalanobisScorer`."""
        return self.path / _FIRST_TIER_SCORER_FILE_NAME

    def get_weights_path(self, member_index: int) -> Path:
        """Return the safetensors file of a timm member."""
        return self.path / _format_member_file_name(member_index, is_onnx=False)

    def get_graph_path(self, member_index: int) -> Path:
        """Return the file of an ONNX member."""
        return self.path / _format_member_file_name(member_index, is_onnx=True)

    def write_content_hashes(self, hashes_by_set: Mapping[str, Iterable[str]]) -> None:
        """Only for a draft, like `write_manifest`."""
        document = {set_name: sorted(hashes) for set_name, hashes in hashes_by_set.items()}
        self.content_hashes_path.write_text(json.dumps(document))

    def write_manifest(self, manifest: Manifest) -> None:
        """Complete a draft: write `manifest` with the checksums of the files that it needs."""
        store = FileStore(self.path)
        checksums = {name: store.compute_sha256(name) for name in sorted(list_tensor_file_names(manifest))}
        content = manifest.model_copy(update={"checksums": checksums}).model_dump_json(indent=1)
        self.manifest_path.write_text(content, encoding="utf-8")

    @cached_property
    def manifest(self) -> Manifest:
        content = FileStore(self.path).read_bytes(MANIFEST_FILE_NAME)
        return parse_manifest(content or b"", self.manifest_path)

    @cached_property
    def content_hashes(self) -> dict[str, set[str]]:
        """The content hashes in each set of images: train, validation, balanced, original and class:LABEL."""
        try:
            hashes_by_set = json.loads(self.content_hashes_path.read_bytes())
        except (FileNotFoundError, ValueError) as error:
            raise UserError(
                f"{self.content_hashes_path} is missing or damaged. Restore it from a backup."
            ) from error
        return {set_name: set(hashes) for set_name, hashes in hashes_by_set.items()}

    @property
    def content_hashes_by_class(self) -> dict[str, set[str]]:
        """The training images of each label. Empty for an imported version, or one of release 0.1.0."""
        return {
            set_name.removeprefix(CLASS_SET_PREFIX): hashes
            for set_name, hashes in self.content_hashes.items()
            if set_name.startswith(CLASS_SET_PREFIX)
        }

    @property
    def trained_content_hashes(self) -> set[str]:
        """The content hashes of every image that the weights were fitted on."""
        return self.content_hashes["train"] | self.content_hashes.get("balanced", set())


def list_tensor_file_names(manifest: Manifest) -> list[str]:
    """List the safetensors and ONNX files that a version with this manifest must have."""
    file_names = [
        _format_member_file_name(index, is_onnx=member.is_onnx)
        for index, member in enumerate(manifest.members)
    ]
    if manifest.has_novelty:
        file_names.append(_FULL_SCORER_FILE_NAME)
    if manifest.cascade and manifest.cascade.first_tier.has_novelty:
        file_names.append(_FIRST_TIER_SCORER_FILE_NAME)
    return file_names


def parse_pointer(content: bytes, location: str) -> list[str]:
    """Return the versions in a pointer file: the current one, then its predecessors, newest first."""
    text = content.decode(errors="replace")
    versions_text, *format_parts = re.split(r"^format (\d+)", text, flags=re.MULTILINE)
    if format_parts:
        check_format_version(location, int(format_parts[0]), _POINTER_FORMAT)
    return versions_text.split()


def serialize_pointer(versions: Sequence[str]) -> bytes:
    return "\n".join([*versions, f"format {_POINTER_FORMAT}\n"]).encode()


def _format_member_file_name(member_index: int, *, is_onnx: bool) -> str:
    return f"member-{member_index}.{'onnx' if is_onnx else 'safetensors'}"
