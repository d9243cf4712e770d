"""Finds the stored image that each record of a label file names, and never another of the same name."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import pyarrow as pa

from taxastream.analytics.sql_session import SqlCatalog, SqlSession
from taxastream.domain.deployment import Deployments
from taxastream.domain.image_id import ImageId
from taxastream.domain.records import get_file_name
from taxastream.errors import UserError
from taxastream.review.label_readers.record import LabelRecord
from taxastream.sources.files import PathIndex
from taxastream.storage.query import Connection
from taxastream.storage.repositories.deployments import parse_deployment_rows
from taxastream_taxonomy.lineages import normalize_name

LABEL_IMPORT_CATALOG = SqlCatalog(Path(__file__).parent / "sql" / "label_import")

# Every memory card has these directories, so they tell no camera from another.
_GENERIC_CARD_DIRECTORY = re.compile(r"(?i)dcim|\d{3}\w{5}|\.*")
_NUMBERED_CARD_DIRECTORY = re.compile(r"(?<![^/\\])\d{3}\w{5}(?=[/\\])")
_UTC_OFFSET_STEP = timedelta(minutes=15)
_MAX_UTC_OFFSET = timedelta(hours=14)


class StoredImage(NamedTuple):
    image_id: str
    source: str
    deployment: str
    sample_id: str | None
    captured_at: datetime | None
    clock_time: datetime | None


class _ImageMatch(NamedTuple):
    image: StoredImage
    is_unconfirmed: bool = False
    """The record names a camera or a sample that is not known to be the image's."""


def match_records_to_images(
    connection: Connection, records: Sequence[LabelRecord], required_deployment: str | None
) -> list[StoredImage | None]:
    """Return each record's image, or None if it is not stored.

    `connection` must have `predictions`, `deployments` and `image_aliases`.

    Raises:
        UserError: A record fits several images.
    """
    candidate_images = _read_candidate_images(connection, records)
    deployments = parse_deployment_rows(connection.sql("FROM deployments").to_arrow_table())
    stations = {record.station for record in records}
    matcher = _ImageMatcher(candidate_images, deployments, stations, required_deployment)
    matches = [matcher.find_image(record) for record in records]

    origins_by_image = defaultdict(set)
    for record, match in zip(records, matches, strict=True):
        if match:
            origin = record.sample_id or record.station or _list_camera_directories(record.paths[0])
            origins_by_image[match.image.image_id].add(origin)
    images: list[StoredImage | None] = []
    for match in matches:
        # Time-lapse cameras share file names and times, and samples share object ids.
        is_ambiguous = match and match.is_unconfirmed and len(origins_by_image[match.image.image_id]) > 1
        images.append(match.image if match and not is_ambiguous else None)
    return images


class _ImageMatcher:
    """Matches one record at a time.

    A `scope` is the set of deployments that a record's station or directory can stand for. It is empty if
    the record names none that is known.
    """

    def __init__(
        self,
        images: Sequence[StoredImage],
        deployments: Deployments,
        stations: Collection[str | None],
        required_deployment: str | None,
    ) -> None:
        self._deployments = deployments
        self._required_deployment = required_deployment
        self._images_by_id = defaultdict(list)
        images_by_deployment = defaultdict(list)
        for image in images:
            self._images_by_id[image.image_id.lower()].append(image)
            # Exports omit the deployment hash where the location is sensitive.
            self._images_by_id[ImageId(image.image_id).base_id.lower()].append(image)
            images_by_deployment[image.deployment].append(image)
        self._path_index = _build_path_index(images)
        self._path_indexes_by_deployment = {
            name: _build_path_index(deployment_images)
            for name, deployment_images in images_by_deployment.items()
        }
        self._deployments_by_alias = _index_deployments_by_alias(deployments, images_by_deployment)
        self._has_known_station = any(map(self._get_deployments_for_alias, stations))

    def find_image(self, record: LabelRecord) -> _ImageMatch | None:
        if images := self._find_images_by_id(record):
            allowed_images = [
                image for image in images if self._required_deployment in (None, image.deployment)
            ]
            return _ImageMatch(allowed_images[0]) if allowed_images else None

        scope = self._get_deployments_for_alias(record.deployment or record.station)
        if record.deployment and not scope:
            return None
        if record.deployment and record.deployment in self._path_indexes_by_deployment:
            scope = {record.deployment}
        is_other_station = not scope and self._has_known_station
        if record.is_from_camera_tool or (record.station and (record.capture_times or is_other_station)):
            return self._find_camera_frame(record, scope)
        for path in (*record.paths, _get_file_stem(record.paths[-1])):
            if images := self._find_images_by_path(path, scope):
                return self._match_by_sample(record, images)
        return None

    def _find_images_by_id(self, record: LabelRecord) -> list[StoredImage]:
        """Exported files are named by their image id, so the path may hold it too."""
        for candidate_id in (record.image_id or "", record.paths[0], _get_file_stem(record.paths[0])):
            if images := self._images_by_id.get(candidate_id.lower()):
                return images
        return []

    def _find_images_by_path(self, path_suffix: str, scope: set[str]) -> list[StoredImage]:
        if self._required_deployment:
            if scope and self._required_deployment not in scope:
                return []
            scope = {self._required_deployment}
        if not scope:
            return self._path_index.find_by_suffix(path_suffix)
        images = []
        for name in sorted(scope):
            if name in self._path_indexes_by_deployment:
                images += self._path_indexes_by_deployment[name].find_by_suffix(path_suffix)
        return images

    def _match_by_sample(self, record: LabelRecord, images: list[StoredImage]) -> _ImageMatch | None:
        sample_prefix = record.sample_id or ""
        if sample_images := [image for image in images if (image.sample_id or "").startswith(sample_prefix)]:
            return _ImageMatch(self._select_unique_image(record, sample_images))
        # Another program may have renamed the sample.
        return _ImageMatch(images[0], is_unconfirmed=True) if len(images) == 1 else None

    def _find_camera_frame(self, record: LabelRecord, scope: set[str]) -> _ImageMatch | None:
        for path in filter(_list_camera_directories, record.paths):
            if images := self._find_images_by_path(path, scope):
                return _ImageMatch(self._select_unique_image(record, images))

        # The path is of another machine, or the record has only a file name.
        directories = _list_camera_directories(record.paths[0])
        if not scope:
            directory_scopes = map(self._get_deployments_for_alias, reversed(directories))
            scope = next(filter(None, directory_scopes), set())
        is_unknown_camera = not scope and bool(record.station or directories)
        for file_name in dict.fromkeys(map(get_file_name, record.paths)):
            images = self._find_images_by_path(file_name, scope)
            if simultaneous_images := self._filter_by_capture_time(images, record.capture_times):
                image = self._select_unique_image(record, simultaneous_images)
                return _ImageMatch(image, is_unconfirmed=not scope)
            if is_unknown_camera:
                continue
            # No time has matched, so an image remains only if it or the record has none.
            untimed_images = [image for image in images if not (record.capture_times and image.captured_at)]
            if remaining_images := [
                image for image in untimed_images if self._has_compatible_directories(record, image)
            ]:
                return _ImageMatch(self._select_unique_image(record, remaining_images))
        return None

    def _has_compatible_directories(self, record: LabelRecord, image: StoredImage) -> bool:
        """Return False if the record's path leads to another card or camera than that of `image`."""
        record_path = record.paths[0].casefold()
        stored_path = image.source.casefold()
        record_cards = _NUMBERED_CARD_DIRECTORY.findall(record_path)
        stored_cards = _NUMBERED_CARD_DIRECTORY.findall(stored_path)
        if record_cards and stored_cards and record_cards[-1] != stored_cards[-1]:
            return False

        record_directories = _list_camera_directories(record_path)
        stored_directories = _list_camera_directories(stored_path)
        matching_directories = {
            name
            for name in record_directories
            if name in stored_directories or image.deployment in self._get_deployments_for_alias(name)
        }
        if not record_directories or record_directories[-1] in matching_directories:
            return True
        # A path with no matching directory is of another machine, and only its station identifies the camera.
        return bool(record.station) and not matching_directories

    def _get_deployments_for_alias(self, alias: str | None) -> set[str]:
        """Return the deployments that have `alias` as their name, former name or location."""
        return self._deployments_by_alias.get(normalize_name(alias or ""), set())

    def _select_unique_image(self, record: LabelRecord, images: list[StoredImage]) -> StoredImage:
        if len(images) > 1:
            images = self._filter_by_capture_time(images, record.capture_times) or images
        # An image is listed once more for each duplicate that arrived under another path.
        image_count = len({image.image_id for image in images})
        if image_count > 1:
            raise UserError(
                f"{record.file_position}: {image_count} stored images are named {record.paths[-1]}. "
                "Give more of its path, its image_id, or --deployment."
            )
        return images[0]

    def _filter_by_capture_time(
        self, images: list[StoredImage], record_times: Sequence[datetime]
    ) -> list[StoredImage]:
        """Return the images taken at one of `record_times`, or else those whose offset has a known cause."""
        if not record_times:
            return []

        def is_same_second(offset: timedelta) -> bool:
            return abs(offset) < timedelta(seconds=1)

        def is_truncated_to_minute(offset: timedelta) -> bool:
            # A spreadsheet drops the seconds when it saves a time.
            return record_times[0].second == 0 and timedelta() < offset < timedelta(minutes=1)

        def is_time_zone_shift(offset: timedelta) -> bool:
            return abs(offset) <= _MAX_UTC_OFFSET and not offset % _UTC_OFFSET_STEP

        image_offsets = [(image, self._compute_time_offsets(image, record_times)) for image in images]
        for is_explained in (is_same_second, is_truncated_to_minute, is_time_zone_shift):
            matching_images = [image for image, offsets in image_offsets if any(map(is_explained, offsets))]
            if matching_images:
                return matching_images
        return []

    def _compute_time_offsets(self, image: StoredImage, record_times: Sequence[datetime]) -> list[timedelta]:
        """Subtract each record time from the corrected time and the clock reading. A file may have either."""
        offsets = []
        for time in record_times:
            if image.captured_at:
                absolute_time = (
                    time if time.tzinfo else self._deployments[image.deployment].convert_to_utc(time)
                )
                offsets.append(image.captured_at - absolute_time)
            if image.clock_time:
                offsets.append(image.clock_time - time.replace(tzinfo=UTC))
        return offsets


def _read_candidate_images(connection: Connection, records: Sequence[LabelRecord]) -> list[StoredImage]:
    file_names = {get_file_name(path) for record in records for path in record.paths}
    image_ids = {record.image_id for record in records if record.image_id}
    names = {*file_names, *map(_get_file_stem, file_names), *image_ids}
    session = SqlSession(connection, LABEL_IMPORT_CATALOG)
    session.load_rows("record_names", pa.table({"name": pa.array(list(names), pa.string())}))
    return [StoredImage(**row) for row in session.query_table("candidate_images").to_pylist()]


def _build_path_index(images: Sequence[StoredImage]) -> PathIndex[StoredImage]:
    return PathIndex((image.source, image) for image in images)


def _index_deployments_by_alias(
    declared_deployments: Deployments, stored_names: Collection[str]
) -> dict[str, set[str]]:
    names_by_alias = defaultdict(set)
    for name in {*declared_deployments, *stored_names}:
        deployment = declared_deployments[name]
        for alias in filter(None, (name, deployment.location, *deployment.former_names)):
            names_by_alias[normalize_name(alias)].add(name)
    return dict(names_by_alias)


def _list_camera_directories(path: str) -> tuple[str, ...]:
    """Return the directories of `path` that can name a camera."""
    directories = PurePosixPath(path.replace("\\", "/").lstrip("/")).parts[:-1]
    return tuple(name for name in directories if not _GENERIC_CARD_DIRECTORY.fullmatch(name))


def _get_file_stem(path: str) -> str:
    return get_file_name(path).rpartition(".")[0] or path
