"""Finds and merges exposures that are stored twice, by the pipeline's own rule in `exposures`.

An earlier release without the duplicate check, or the joining of two deployments, can leave such pairs.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from itertools import batched, chain, groupby
from typing import NamedTuple

import pyarrow as pa

from taxastream.core.workspace import Workspace
from taxastream.domain.image_id import ImageId
from taxastream.media.hashing import is_distinctive
from taxastream.pipeline.exposures import (
    EXPOSURE_COLUMNS,
    IMAGE_SUFFIX_PATTERN,
    Evidence,
    Exposure,
    is_same_exposure,
    parse_id_from_file_name,
)
from taxastream.storage.query import open_connection
from taxastream.storage.repositories.images import read_stored_images
from taxastream.storage.repository_set import RepositorySet
from taxastream.storage.schemas import Row

_DUPLICATE_COLUMNS = ("deployment", "image_id", "source", "duplicate_of", "other_source", "content_hash")
_DUPLICATES_SCHEMA = pa.schema(dict.fromkeys(_DUPLICATE_COLUMNS, pa.string()))
_IDS_PER_COMMIT = 20_000
# The first few rows of a group represent the rest, so that thousands of black frames are not compared
# pairwise.
_REPRESENTATIVE_COUNT = 2

# Each key groups the rows that may be one exposure. The rule then decides within a group.
_CONTENT_GROUP_KEY = "deployment || '/' || content_hash"
_NAME_GROUP_KEY = "deployment || '/' || upper(stem)"
_EXPORT_GROUP_KEY = r"if(regexp_full_match(stem, '\d{8}T\d{6}-[0-9a-f-]+'), stem, image_id)"
# An expired image's content hash is in the alias that starts with its own id.
_IMAGES_QUERY = rf"""
    SELECT {", ".join(EXPOSURE_COLUMNS)}, arrived_at, content_hash,
           regexp_replace(regexp_replace(source, '^.*[/\\]', ''), '{IMAGE_SUFFIX_PATTERN}', '') AS stem
    FROM predictions LEFT JOIN (
        SELECT image_id, content_hash FROM images
        UNION SELECT image_id, content_hash FROM image_aliases WHERE starts_with(alias_id, image_id)
    ) USING (image_id)"""


class _DuplicatePair(NamedTuple):
    duplicate: Row
    original: Row


def find_stored_duplicates(workspace: Workspace) -> pa.Table:
    """Return a row for each image that repeats the exposure of the image `duplicate_of`."""
    pairs = chain(
        _pair_by_content(workspace),
        _pair_by_name(workspace, _NAME_GROUP_KEY),
        _pair_by_name(workspace, _EXPORT_GROUP_KEY),
    )
    return _build_duplicates_table(pairs)


def find_equal_content_duplicates(workspace: Workspace) -> pa.Table:
    """Return `image_id` and `content_hash` of both images of each pair of duplicates with equal content."""
    duplicates = _build_duplicates_table(_pair_by_content(workspace))
    columns = ["image_id", "content_hash"]
    originals = duplicates.select(["duplicate_of", "content_hash"]).rename_columns(columns)
    return pa.concat_tables([duplicates.select(columns), originals])


def merge_duplicates(workspace: Workspace, duplicates: pa.Table) -> None:
    """Remove the `duplicates` that `find_stored_duplicates` returned.

    Their labels and screenings pass to the original, and so does their sample if the original has none.
    """
    repositories = RepositorySet(workspace.tables)
    for rows in batched(duplicates.to_pylist(), _IDS_PER_COMMIT, strict=False):
        replacement_ids = {row["image_id"]: row["duplicate_of"] for row in rows}
        removed = repositories.predictions.read_by_keys(
            replacement_ids, ["image_id", "deployment", "sample_id"]
        )
        inherited_samples = {
            (replacement_ids[row["image_id"]], row["deployment"]): row["sample_id"]
            for row in removed.to_pylist()
            if row["sample_id"]
        }
        repositories.predictions.fill_missing_samples(inherited_samples)
        repositories.merge_images(replacement_ids)
        repositories.remove_empty_samples(
            {(deployment, sample_id) for (_, deployment), sample_id in inherited_samples.items()}
        )


def merge_joined_duplicates(workspace: Workspace, deployment: str) -> int:
    """Merge the duplicates in `deployment` that were first stored under two names. Return their number."""
    rows = [
        row
        for row in _build_duplicates_table(_pair_by_content(workspace)).to_pylist()
        if row["deployment"] == deployment
        and ImageId(row["image_id"]).deployment_hash != ImageId(row["duplicate_of"]).deployment_hash
    ]
    if rows:
        merge_duplicates(workspace, pa.Table.from_pylist(rows, _DUPLICATES_SCHEMA))
    return len(rows)


def _build_duplicates_table(pairs: Iterable[_DuplicatePair]) -> pa.Table:
    """Keep the first pair of each duplicate, and point it at an original that is no duplicate itself."""
    pairs_by_duplicate_id: dict[str, _DuplicatePair] = {}
    for pair in pairs:
        duplicate_id = pair.duplicate["image_id"]
        original = _follow_to_final_original(pair.original, pairs_by_duplicate_id)
        # Two groupings can name one pair in opposite directions.
        if original["image_id"] != duplicate_id:
            pairs_by_duplicate_id.setdefault(duplicate_id, _DuplicatePair(pair.duplicate, original))
    rows = []
    for pair in pairs_by_duplicate_id.values():
        original = _follow_to_final_original(pair.original, pairs_by_duplicate_id)
        rows.append(
            pair.duplicate | {"duplicate_of": original["image_id"], "other_source": original["source"]}
        )
    return pa.Table.from_pylist(rows, _DUPLICATES_SCHEMA).sort_by("image_id")


def _follow_to_final_original(row: Row, pairs_by_duplicate_id: Mapping[str, _DuplicatePair]) -> Row:
    while row["image_id"] in pairs_by_duplicate_id:
        row = pairs_by_duplicate_id[row["image_id"]].original
    return row


def _read_row_groups(workspace: Workspace, group_key_sql: str) -> list[list[Row]]:
    """Return the groups of more than one row. In each, rows with a time and earlier arrivals come first."""
    with open_connection(workspace, ["predictions", "images", "image_aliases"]) as connection:
        rows = connection.sql(
            f"""WITH keyed AS NOT MATERIALIZED (SELECT *, {group_key_sql} AS group_key FROM ({_IMAGES_QUERY}))
                FROM keyed
                SEMI JOIN (SELECT group_key FROM keyed GROUP BY ALL HAVING count(group_key) > 1)
                    USING (group_key)
                ORDER BY group_key, clock_time IS NULL, arrived_at, image_id"""
        ).to_arrow_table()
    return [list(group) for _, group in groupby(rows.to_pylist(), lambda row: row["group_key"])]


def _pair_by_name(workspace: Workspace, group_key_sql: str) -> Iterator[_DuplicatePair]:
    """Yield the pairs whose names prove one exposure, whatever happened to the pixels."""
    for group in _read_row_groups(workspace, group_key_sql):
        first_row, *other_rows = sorted(group, key=_compute_original_rank)
        first = Exposure.from_stored_row(first_row)
        for row in other_rows:
            exposure = Exposure.from_stored_row(row)
            exported_id = parse_id_from_file_name(exposure.source)
            is_export = exported_id and exported_id.base_id == first.image_id.base_id
            has_same_unique_name = exposure.unique_name and exposure.unique_name == first.unique_name
            # An export to a table keeps an instrument's own object id.
            has_same_object_id = (
                exposure.evidence is first.evidence is Evidence.OBJECT_NUMBER
                and exposure.source == first.source
                and exposure.policy.has_loose_files != first.policy.has_loose_files
            )
            if has_same_object_id and first.policy.has_loose_files:
                yield _DuplicatePair(duplicate=first_row, original=row)
            elif is_export or has_same_unique_name or has_same_object_id:
                yield _DuplicatePair(duplicate=row, original=first_row)


def _compute_original_rank(row: Row) -> tuple[bool, bool]:
    """Sort exported files last, and images with a sample first."""
    is_export = parse_id_from_file_name(row["source"] or "") is not None
    return is_export, not row["sample_id"]


def _pair_by_content(workspace: Workspace) -> Iterator[_DuplicatePair]:
    """Yield the pairs with equal content that `is_same_exposure` accepts."""
    groups = _read_row_groups(workspace, _CONTENT_GROUP_KEY)
    distinctive_hashes = _find_distinctive_hashes(workspace, groups)
    shifts_by_deployment: dict[str, set[timedelta]] = defaultdict(set)
    # Distinctive frames come first, since their clock shifts identify the uniform ones.
    for group in sorted(groups, key=lambda group: group[0]["content_hash"] not in distinctive_hashes):
        is_group_distinctive = group[0]["content_hash"] in distinctive_hashes
        shifts = shifts_by_deployment[group[0]["deployment"]]
        content_group = _EqualContentGroup(is_distinctive=is_group_distinctive)
        for row in group:
            exposure = Exposure.from_stored_row(row, row["content_hash"])
            earlier = content_group.find_same_exposure(exposure, shifts)
            if not earlier:
                content_group.add_exposure(exposure, row)
                continue
            if is_group_distinctive and exposure.clock_reading and earlier.exposure.clock_reading:
                shifts.add(exposure.clock_reading - earlier.exposure.clock_reading)
            is_numbered = exposure.evidence is Evidence.OBJECT_NUMBER
            if is_numbered and earlier.exposure.evidence is not Evidence.OBJECT_NUMBER:
                yield _DuplicatePair(duplicate=earlier.row, original=row)
            else:
                yield _DuplicatePair(duplicate=row, original=earlier.row)


def _find_distinctive_hashes(workspace: Workspace, groups: list[list[Row]]) -> set[str]:
    """Decode one stored image per content hash. Content whose copies have expired counts as uniform."""
    hashes_by_image_id = {
        row["image_id"]: row["content_hash"] for group in groups for row in group[:_REPRESENTATIVE_COUNT]
    }
    is_distinctive_by_hash: dict[str, bool] = {}
    for image in read_stored_images(workspace, hashes_by_image_id):
        content_hash = hashes_by_image_id[image["image_id"]]
        if content_hash not in is_distinctive_by_hash:
            is_distinctive_by_hash[content_hash] = is_distinctive(image["bytes"])
    return {content_hash for content_hash in is_distinctive_by_hash if is_distinctive_by_hash[content_hash]}


class _StoredExposure(NamedTuple):
    exposure: Exposure
    row: Row


class _EqualContentGroup:
    """The separate exposures found so far among one deployment's images with one content hash."""

    def __init__(self, *, is_distinctive: bool) -> None:
        self._is_distinctive = is_distinctive
        self._representatives: list[_StoredExposure] = []
        self._exposures_by_file_name: dict[str, list[_StoredExposure]] = defaultdict(list)

    def add_exposure(self, exposure: Exposure, row: Row) -> None:
        stored = _StoredExposure(exposure, row)
        if len(self._representatives) < _REPRESENTATIVE_COUNT:
            self._representatives.append(stored)
        self._exposures_by_file_name[exposure.file_name].append(stored)

    def find_same_exposure(self, exposure: Exposure, clock_shifts: set[timedelta]) -> _StoredExposure | None:
        for stored in chain(self._representatives, self._exposures_by_file_name[exposure.file_name]):
            if is_same_exposure(exposure, stored.exposure, lambda: self._is_distinctive, clock_shifts):
                return stored
        return None
