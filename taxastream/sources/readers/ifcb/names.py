"""The names of IFCB bins and of their images, which hold the capture time in UTC."""

import re
from datetime import UTC, datetime

from taxastream.domain.identity_policy import IdentityPolicy
from taxastream.domain.records import VALID_YEARS, CaptureMetadata
from taxastream.sources.readers.base import MetadataReader

INSTRUMENT = "ifcb"
_BIN_PATTERN = r"(?:D(?P<new_style_time>\d{8}T\d{6})_IFCB\d+|IFCB\d+_(?P<old_style_time>\d{4}_\d{3}_\d{6}))"
BIN_NAME = re.compile(_BIN_PATTERN, re.IGNORECASE | re.ASCII)
IMAGE_NAME = re.compile(rf"(?P<bin>{_BIN_PATTERN})_(?P<target>\d{{5,7}})(?!\d)", re.IGNORECASE | re.ASCII)


class IfcbMetadataReader(MetadataReader):
    instrument = INSTRUMENT
    identity_policy = IdentityPolicy(hashed_content="pixels", unique_name_pattern=IMAGE_NAME)

    def read_metadata(self, file_name: str, data: bytes) -> CaptureMetadata | None:
        match = IMAGE_NAME.match(file_name)
        if not match:
            return None
        raw_time = match["new_style_time"] or match["old_style_time"]
        return CaptureMetadata(parse_bin_time(match), raw_time, str(int(match["target"])), INSTRUMENT)


def parse_bin_time(name_match: re.Match[str]) -> datetime | None:
    """Return the time in a match of `BIN_NAME` or `IMAGE_NAME`, or None if it is not a valid date."""
    try:
        if name_match["new_style_time"]:
            time = datetime.strptime(name_match["new_style_time"], "%Y%m%dT%H%M%S")
        else:
            time = datetime.strptime(name_match["old_style_time"], "%Y_%j_%H%M%S")
    except ValueError:
        return None
    return time.replace(tzinfo=UTC) if time.year in VALID_YEARS else None
