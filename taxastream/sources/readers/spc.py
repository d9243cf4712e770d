"""File names of the Scripps Plankton Camera (SPC) and of Eawag's dual-magnification model."""

import re
from datetime import UTC, datetime, timedelta

from taxastream.domain.identity_policy import IdentityPolicy
from taxastream.domain.records import CaptureMetadata
from taxastream.sources.readers.base import MetadataReader

INSTRUMENT = "spc"
# PREFIX-time[-camera clock]-frame-roi-x-y-width-height, plus whatever a copy or a converter has added.
_FILE_NAME = re.compile(
    r"SPC[\w-]{0,60}?-(?P<time>\d{1,17})(?:-\d{1,20})?-(?P<frame>\d{1,12})-(?P<roi>\d{1,6})"
    r"(?:-\d{1,6}){4}(?!-?\d)",
    re.IGNORECASE | re.ASCII,
)
_CROP_BOUNDS = re.compile(r"-(\d{1,6})-(\d{1,6})-(\d{1,6})-(\d{1,6})(?!-?\d)")
_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# A firmware bug writes zero or a tiny number in place of the time.
_PLAUSIBLE_UNIX_TIMES_S = range(10**9, 5 * 10**9)


class SpcMetadataReader(MetadataReader):
    instrument = INSTRUMENT
    identity_policy = IdentityPolicy()

    def read_metadata(self, file_name: str, data: bytes) -> CaptureMetadata | None:
        return parse_file_name(file_name)

    def parse_object_centre(self, file_name: str) -> tuple[float, float] | None:
        bounds_match = _FILE_NAME.search(file_name) and _CROP_BOUNDS.search(file_name)
        if not bounds_match:
            return None
        x, y, width, height = map(int, bounds_match.groups())
        # Software that does not know the position writes zeros.
        return (x + width / 2, y + height / 2) if x or y else None


def parse_file_name(file_name: str) -> CaptureMetadata | None:
    match = _FILE_NAME.search(file_name)
    if not match:
        return None
    object_number = f"{int(match['frame'])}-{int(match['roi'])}"
    return CaptureMetadata(_convert_unix_time(int(match["time"])), match["time"], object_number, INSTRUMENT)


def _convert_unix_time(seconds_or_microseconds: int) -> datetime | None:
    if seconds_or_microseconds in _PLAUSIBLE_UNIX_TIMES_S:
        return _UNIX_EPOCH + timedelta(seconds=seconds_or_microseconds)
    if seconds_or_microseconds // 10**6 in _PLAUSIBLE_UNIX_TIMES_S:
        return _UNIX_EPOCH + timedelta(microseconds=seconds_or_microseconds)
    return None
