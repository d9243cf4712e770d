"""The two interfaces that a format can implement. `sources.registry` lists the implementations."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from taxastream.domain.identity_policy import IdentityPolicy
from taxastream.domain.records import CaptureMetadata, Record, SampleRecord


class MetadataReader(ABC):
    """Reads what an instrument records in a single image's name or bytes, by whichever route it arrives."""

    instrument: str
    identity_policy: IdentityPolicy
    """Applies to the images that this reader recognizes."""

    @abstractmethod
    def read_metadata(self, file_name: str, data: bytes) -> CaptureMetadata | None:
        """Return None for an image of another format. Never raise on damaged `data`."""

    def recover_metadata(self, file_name: str, raw_time: str) -> CaptureMetadata | None:
        """Rebuild the result of `read_metadata` for a stored image, whose original bytes are gone."""
        return self.read_metadata(file_name, b"")

    def parse_object_centre(self, file_name: str) -> tuple[float, float] | None:
        """Return a crop's (x, y) centre in the camera's frame, in pixels, if `file_name` records it."""
        return None


@dataclass(frozen=True)
class AuxiliaryImages:
    """Matches the image files of a sample that are not objects, such as collages and masks."""

    source_prefixes: tuple[str, ...]
    suffixes: tuple[str, ...]
    """In lower case."""


class BundleReader(ABC):
    """Reads a format in which several files belong together. One path identifies each such bundle."""

    instrument: str
    identity_policy: IdentityPolicy | None
    """Applies to records that have this `instrument`. None if a `MetadataReader` identifies them instead."""
    has_object_numbers = False
    """Whether it gives each image an `object_number`."""
    has_deployment_names = False
    """Whether its files name their deployments, so that the user need not."""

    @abstractmethod
    def find_bundle_path(self, file: Path) -> Path | None:
        """Return the path of the bundle that `file` belongs to, or None. This runs for every file."""

    @abstractmethod
    def list_member_files(self, bundle_path: Path) -> set[Path]:
        """Return all files that the bundle accounts for, so that none is also read as a single image."""

    @abstractmethod
    def read_records(self, bundle_path: Path, deployment: str) -> Iterator[Record]:
        """Yield each sample before its images. Raise UserError if a file is malformed."""

    def find_exported_images(self, bundle_paths: Sequence[Path], files: Sequence[Path]) -> set[Path]:
        """Return those of `files` that were exported from one of the bundles, and so would count twice."""
        return set()

    def get_auxiliary_images(self, sample: SampleRecord) -> AuxiliaryImages | None:
        """Describe the files of `sample` that pass for organisms if they arrive before it."""
        return None
