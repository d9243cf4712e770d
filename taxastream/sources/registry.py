"""The reader registry, through which generic code uses instrument knowledge without naming an instrument."""

from taxastream.domain.identity_policy import IdentityPolicy
from taxastream.domain.records import CaptureMetadata, SampleRecord, get_file_name
from taxastream.sources.readers.base import AuxiliaryImages, BundleReader, MetadataReader
from taxastream.sources.readers.camtrap_dp.reader import CamtrapDpReader
from taxastream.sources.readers.ecotaxa.reader import EcoTaxaReader
from taxastream.sources.readers.exif import ExifMetadataReader
from taxastream.sources.readers.flowcam.reader import FlowCamReader
from taxastream.sources.readers.ifcb.names import IfcbMetadataReader
from taxastream.sources.readers.ifcb.reader import IfcbReader
from taxastream.sources.readers.megadetector import is_detector_file as is_detector_file
from taxastream.sources.readers.megadetector import read_detections as read_detections
from taxastream.sources.readers.spc import SpcMetadataReader

_DEFAULT_POLICY = IdentityPolicy()

METADATA_READERS: tuple[MetadataReader, ...] = (
    SpcMetadataReader(),
    IfcbMetadataReader(),
    ExifMetadataReader(),
)
"""The first reader that recognizes an image determines its id, so this order is a stored format."""


def read_capture_metadata(file_name: str, data: bytes) -> CaptureMetadata:
    """Return what the instrument recorded in `file_name` or in the encoded image `data`."""
    for reader in METADATA_READERS:
        if metadata := reader.read_metadata(file_name, data):
            return metadata
    return CaptureMetadata()


def recover_capture_metadata(file_name: str, raw_time: str | None) -> CaptureMetadata:
    """Rebuild a stored image's metadata from its file name and its `instrument_time` column."""
    for reader in METADATA_READERS:
        if metadata := reader.recover_metadata(file_name, raw_time or ""):
            return metadata
    return CaptureMetadata()


def parse_object_centre(source: str) -> tuple[float, float] | None:
    """Return a crop's (x, y) centre in the camera's frame, in pixels, if its file name records that."""
    file_name = get_file_name(source)
    for reader in METADATA_READERS:
        if centre := reader.parse_object_centre(file_name):
            return centre
    return None


BUNDLE_READERS: tuple[BundleReader, ...] = (
    IfcbReader(),
    EcoTaxaReader(),
    FlowCamReader(),
    CamtrapDpReader(read_capture_metadata),
)
"""A file belongs to the first reader that recognizes it."""

_FILE_POLICIES = {reader.instrument: reader.identity_policy for reader in METADATA_READERS}
_RECORD_POLICIES = {
    reader.instrument: reader.identity_policy for reader in BUNDLE_READERS if reader.identity_policy
}
_NUMBERED_INSTRUMENTS = {reader.instrument for reader in BUNDLE_READERS if reader.has_object_numbers}


def get_file_policy(instrument: str | None) -> IdentityPolicy:
    """Return the policy for an image's own file name and metadata, by `CaptureMetadata.instrument`."""
    return _FILE_POLICIES.get(instrument or "", _DEFAULT_POLICY)


def get_record_policy(instrument: str | None) -> IdentityPolicy:
    """Return the policy for what a table or a package states about an image, by `InputRecord.instrument`."""
    return _RECORD_POLICIES.get(instrument or "", _DEFAULT_POLICY)


def is_record_numbered(instrument: str | None) -> bool:
    """Return whether the reader of `instrument` gives each record an `object_number`."""
    return instrument in _NUMBERED_INSTRUMENTS


def is_hashed_by_pixels(instrument: str | None) -> bool:
    policies = (get_file_policy(instrument), get_record_policy(instrument))
    return any(policy.hashed_content == "pixels" for policy in policies)


def list_stable_name_instruments() -> list[str]:
    """Return the instruments whose images can get another id while they keep their file name."""
    policies = [*_FILE_POLICIES.items(), *_RECORD_POLICIES.items()]
    return sorted(
        {instrument for instrument, policy in policies if policy.is_time_editable or policy.has_loose_files}
    )


def get_auxiliary_images(sample: SampleRecord) -> AuxiliaryImages | None:
    """Describe the files of `sample` that pass for organisms if they arrive before it, if there are any."""
    for reader in BUNDLE_READERS:
        if reader.instrument == sample.instrument:
            return reader.get_auxiliary_images(sample)
    return None
