"""Reads a Camtrap DP package. Each of its deployments is a sample, followed by its local media."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone
from itertools import chain
from pathlib import Path
from statistics import median_low

from pydantic import ValidationError

from taxastream.domain.identity_policy import IdentityPolicy
from taxastream.domain.records import CAMERA, CaptureMetadata, Record, SampleRecord, validate_sample
from taxastream.errors import UserError, format_validation_error
from taxastream.sources.files import find_file_within, find_files, format_source, read_image_file
from taxastream.sources.readers.base import BundleReader
from taxastream.sources.readers.camtrap_dp.frames import AnnotatedFrame, read_frames
from taxastream.sources.readers.camtrap_dp.tables import (
    CamtrapRow,
    find_table_paths,
    is_package_descriptor,
    read_table_rows,
)

# Agouti adds plots of its camera calibration, which no table lists.
_PLOT_DIRECTORY = re.compile(r"(.*[_ -])?plots", re.IGNORECASE)
_OFFSET_SAMPLE_FRAME_COUNT = 9
_OFFSET_STEP = timedelta(minutes=15)
_CLOCK_TOLERANCE = timedelta(minutes=2)
# Western China's legal time is this far from its mean solar time.
_MAX_OFFSET_FROM_SOLAR_H = 3.5


class CamtrapDpReader(BundleReader):
    """The bundle path is that of `datapackage.json`."""

    instrument = CAMERA
    identity_policy = IdentityPolicy(is_time_editable=True)
    has_deployment_names = True

    def __init__(self, read_capture_metadata: Callable[[str, bytes], CaptureMetadata]) -> None:
        """Take the registry's `read_capture_metadata`, which this module cannot import without a cycle."""
        self._read_capture_metadata = read_capture_metadata

    def find_bundle_path(self, file: Path) -> Path | None:
        return file if is_package_descriptor(file) else None

    def list_member_files(self, bundle_path: Path) -> set[Path]:
        directory = bundle_path.parent
        table_paths = find_table_paths(bundle_path)
        media_files = [
            find_file_within(directory, row["filePath"]) for row in read_table_rows(table_paths.media)
        ]
        plot_directories = [
            path for path in directory.iterdir() if _PLOT_DIRECTORY.fullmatch(path.name) and path.is_dir()
        ]
        # A survey's "plots" may be sites, whose frames have a capture time and must not be skipped.
        plot_files = [file for file in find_files(plot_directories) if not self._read_camera_time(file)]
        table_files = (table_paths.deployments, table_paths.media, table_paths.observations)
        return {file for file in chain(table_files, media_files, plot_files) if file}

    def read_records(self, bundle_path: Path, deployment: str) -> Iterator[Record]:
        """Ignore `deployment`, because the package names its own."""
        frames_by_deployment = defaultdict(list)
        for frame in read_frames(bundle_path):
            frames_by_deployment[frame.deployment].append(frame)
        package_original_id = _find_first_original_id(chain.from_iterable(frames_by_deployment.values()))
        for row in read_table_rows(find_table_paths(bundle_path).deployments):
            frames = frames_by_deployment.pop(row["deploymentID"], [])
            sample = _build_deployment_sample(row, frames, bundle_path)
            sample = self._convert_start_to_local_time(sample, frames)
            yield replace(
                sample, original_id=_find_first_original_id(frames) if frames else package_original_id
            )
            for frame in frames:
                if frame.file:
                    yield replace(
                        read_image_file(frame.file, sample.deployment),
                        time=frame.time,
                        sample_id=sample.sample_id,
                        instrument=CAMERA,
                        labels=frame.labels,
                        screenings=frame.screenings,
                        original_id=frame.original_id,
                    )
        if frames_by_deployment:
            unlisted_name = next(iter(frames_by_deployment))
            raise UserError(
                f"{bundle_path}: its media name the deployment {unlisted_name!r}, "
                "which its deployments table lacks. Add it."
            )

    def _convert_start_to_local_time(
        self, sample: SampleRecord, frames: list[AnnotatedFrame]
    ) -> SampleRecord:
        """The start's offset becomes the deployment's, but a package in UTC does not record the local one."""
        if not sample.started_at or sample.started_at.utcoffset() != timedelta():
            return sample
        clock_lead = self._measure_camera_clock_lead(frames)
        utc_offset = _round_to_utc_offset(clock_lead, sample.longitude) if clock_lead else None
        if not utc_offset:
            return sample
        return replace(sample, started_at=sample.started_at.astimezone(timezone(utc_offset)))

    def _measure_camera_clock_lead(self, frames: list[AnnotatedFrame]) -> timedelta | None:
        """Return the median by which the camera's clock was ahead of UTC, over a sample of `frames`."""
        timed_files = [
            (frame.file, frame.time) for frame in frames if frame.file and frame.time and frame.time.tzinfo
        ]
        stride = max(1, len(timed_files) // _OFFSET_SAMPLE_FRAME_COUNT)
        leads = []
        for file, true_time in timed_files[::stride]:
            if camera_time := self._read_camera_time(file):
                leads.append(camera_time.replace(tzinfo=UTC) - true_time)
        return median_low(leads) if leads else None

    def _read_camera_time(self, file: Path) -> datetime | None:
        return self._read_capture_metadata(file.name, read_image_file(file, "").data).time


def _find_first_original_id(frames: Iterable[AnnotatedFrame]) -> str | None:
    return next((frame.original_id for frame in frames if frame.original_id), None)


def _build_deployment_sample(
    row: CamtrapRow, frames: list[AnnotatedFrame], descriptor_path: Path
) -> SampleRecord:
    sample_fields = {
        "deployment": row["deploymentID"],
        "sample_id": row["deploymentID"],
        "expected_images": len(frames),
        "started_at": row.parse_time("deploymentStart", "start"),
        "ended_at": row.parse_time("deploymentEnd", "end", is_end=True),
        "instrument": CAMERA,
        "source": format_source(descriptor_path),
        "flag": None if all(frame.file for frame in frames) else "missing file",
        "location": row["locationID"] or row["locationName"] or None,
        "latitude": row.parse_number("latitude"),
        "longitude": row.parse_number("longitude"),
        "coordinate_uncertainty_m": row.parse_number("coordinateUncertainty") or None,
    }
    try:
        return validate_sample(sample_fields)
    except ValidationError as error:
        raise row.build_error(format_validation_error(error)) from error


def _round_to_utc_offset(clock_lead: timedelta, longitude: float | None) -> timedelta | None:
    """Return the time zone offset near `clock_lead`, or None if none is near and possible at `longitude`."""
    offset = round(clock_lead / _OFFSET_STEP) * _OFFSET_STEP
    offset_h = offset / timedelta(hours=1)
    if abs(clock_lead - offset) > _CLOCK_TOLERANCE or not -12 <= offset_h <= 14:
        return None
    if longitude is None:
        return offset
    # Zones near the date line are a whole day from their solar time.
    offset_from_solar_h = (offset_h - longitude / 15 + 12) % 24 - 12
    return offset if abs(offset_from_solar_h) <= _MAX_OFFSET_FROM_SOLAR_H else None
