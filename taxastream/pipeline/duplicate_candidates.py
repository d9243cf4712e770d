"""Finds the ids under which an input's exposure may already be stored. `duplicates` decides among them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from taxastream.domain.deployment import Deployments
from taxastream.domain.image_id import ImageId
from taxastream.media.hashing import compute_pixel_hash
from taxastream.pipeline.exposures import (
    IMAGE_SUFFIX_PATTERN,
    Evidence,
    Exposure,
    get_image_stem,
    get_original_id,
    recover_stored_metadata,
)
from taxastream.pipeline.identification import IdentifiedRecord, normalize_record_time
from taxastream.sources.registry import get_record_policy, is_hashed_by_pixels, list_stable_name_instruments
from taxastream.storage.exposure_lookup import ExposureLookup
from taxastream.storage.repositories.aliases import AliasRepository
from taxastream.storage.schemas import Row

MAX_EXHAUSTIVE_ROWS = 1000
"""In a deployment with more rows, an expired image is found only if it has the input's file name."""

type ContentCandidates = dict[str, str]
"""The content hash by image id, of the images that would have an input's content if they are stored."""


class DuplicateQuery(NamedTuple):
    """A readable input, prepared for the duplicate check."""

    identified: IdentifiedRecord
    exposure: Exposure
    content_hash: str
    original_id: ImageId | None

    @classmethod
    def from_input(cls, identified: IdentifiedRecord) -> DuplicateQuery:
        assert identified.content_hash
        exposure = Exposure.from_input(identified)
        return cls(identified, exposure, identified.content_hash, get_original_id(identified))

    @property
    def needs_content_search(self) -> bool:
        """Any other input can only duplicate an image whose id it can compute, and needs no index."""
        return self.exposure.evidence is Evidence.NONE or self.exposure.policy.is_time_editable


class Candidates(NamedTuple):
    """The ids under which the exposure of `query` may be stored. None of them has been looked up yet."""

    query: DuplicateQuery
    alias_target_ids: list[str]
    """The images to which stored aliases of the input's id lead."""
    original_ids: list[str]
    """The ids that the input had before an export or in an earlier release, and their aliases' targets."""
    content_candidates: ContentCandidates
    """Unlike the ids above, these match only if `is_same_exposure` agrees."""


class CandidateFinder:
    def __init__(self, lookup: ExposureLookup, aliases: AliasRepository) -> None:
        self._lookup = lookup
        self._aliases = aliases
        self._expired_images = _ExpiredImageFinder(lookup)

    def find_candidates(
        self,
        queries: Sequence[DuplicateQuery],
        deployments: Deployments,
        uniform_content_hashes: Collection[str],
        *,
        is_exhaustive: bool,
    ) -> list[Candidates]:
        """Return the candidates of each of `queries`, in their order.

        Args:
            uniform_content_hashes: As for `find_by_content`.
            is_exhaustive: Also consider images that were stored without their name, metadata or table. This
                may decode an input.
        """
        input_ids_by_query = [
            list_ids_under_all_names(query.exposure.image_id, query.exposure.deployment, deployments)
            for query in queries
        ]
        original_ids_by_query = [_list_original_ids(query, deployments) for query in queries]
        alias_chains = self._aliases.get_chains(set().union(*input_ids_by_query, *original_ids_by_query))
        content_hits = self.find_by_content(queries, uniform_content_hashes)
        pixel_hits = self._find_by_pixels(queries) if is_exhaustive else {}

        all_candidates = []
        for query, input_ids, original_ids in zip(
            queries, input_ids_by_query, original_ids_by_query, strict=True
        ):
            input_id = query.exposure.image_id
            content_candidates = content_hits.get(input_id, {})
            if is_exhaustive:
                content_candidates |= compute_unnumbered_candidates(
                    query, _list_id_times_without_metadata(query), deployments
                )
                content_candidates |= pixel_hits.get(input_id, {})
            content_candidates.pop(input_id, None)
            alias_target_ids = _follow_alias_chains(input_ids, alias_chains)
            original_ids += _follow_alias_chains(original_ids, alias_chains)
            all_candidates.append(Candidates(query, alias_target_ids, original_ids, content_candidates))
        return all_candidates

    def find_by_content(
        self, queries: Sequence[DuplicateQuery], uniform_content_hashes: Collection[str]
    ) -> dict[str, ContentCandidates]:
        """Return, by input id, the other stored or expired images that have the input's content hash.

        Args:
            uniform_content_hashes: Frames with these are skipped, or each black frame would be compared with
                all earlier ones.
        """
        queries = [
            query
            for query in queries
            if query.needs_content_search
            and not (query.content_hash in uniform_content_hashes and query.exposure.has_only_editable_time)
        ]
        ids_by_content = self._lookup.find_by_content({query.content_hash for query in queries})
        expired_ids = self._expired_images.find_image_ids(queries)
        hits: dict[str, ContentCandidates] = {}
        for query in queries:
            input_id = query.exposure.image_id
            image_ids = {*ids_by_content.get(query.content_hash, ()), *expired_ids.get(input_id, ())}
            hits[input_id] = dict.fromkeys(sorted(image_ids - {input_id}), query.content_hash)
        return hits

    def _find_by_pixels(self, queries: Sequence[DuplicateQuery]) -> dict[str, ContentCandidates]:
        """Find the renamed files of an instrument whose images are hashed by their decoded pixels."""
        queries = [query for query in queries if query.exposure.evidence is Evidence.NONE]
        pixel_hashed_deployments = {
            deployment
            for deployment in {query.exposure.deployment for query in queries}
            if any(map(is_hashed_by_pixels, self._lookup.get_sample_instruments(deployment)))
        }
        pixel_hashes = {
            query.exposure.image_id: compute_pixel_hash(query.identified.record.data)
            for query in queries
            if query.exposure.deployment in pixel_hashed_deployments
        }
        ids_by_content = self._lookup.find_by_content(set(pixel_hashes.values()))
        return {
            input_id: dict.fromkeys(sorted(ids_by_content.get(pixel_hash, ())), pixel_hash)
            for input_id, pixel_hash in pixel_hashes.items()
        }


class _ExpiredImageFinder:
    """Finds images whose content hash was lost when table format 1 expired them.

    An id is a digest of a time, an object number and a content hash. The first two can be recovered from
    `predictions`, so an input's hash can be tested against the id. This scans `predictions` once per
    deployment, and only in a workspace that has expired images.
    """

    def __init__(self, lookup: ExposureLookup) -> None:
        self._lookup = lookup
        self._rows_by_deployment: dict[str, pa.Table] = {}

    def find_image_ids(self, queries: Sequence[DuplicateQuery]) -> dict[str, set[str]]:
        """Return, by input id, the stored ids that were computed from the input's content hash."""
        if not (queries and self._lookup.has_expired_images()):
            return {}
        image_ids: dict[str, set[str]] = {}
        for deployment in {query.exposure.deployment for query in queries}:
            deployment_queries = [query for query in queries if query.exposure.deployment == deployment]
            image_ids |= _match_content_hashes(deployment_queries, self._load_deployment_rows(deployment))
        return image_ids

    def _load_deployment_rows(self, deployment: str) -> pa.Table:
        """Return the deployment's predictions with a `stem` column, from the cache after the first call."""
        if deployment not in self._rows_by_deployment:
            rows = self._lookup.read_deployment(
                deployment, MAX_EXHAUSTIVE_ROWS, list_stable_name_instruments()
            )
            file_names = pc.replace_substring_regex(rows["source"].fill_null(""), r"^.*[/\\]", "")
            stems = pc.replace_substring_regex(file_names, IMAGE_SUFFIX_PATTERN, "")
            self._rows_by_deployment[deployment] = rows.append_column("stem", stems)
        return self._rows_by_deployment[deployment]


def list_ids_under_all_names(image_id: ImageId, deployment: str, deployments: Deployments) -> list[str]:
    """Return the ids that an image has under the current and the former names of `deployment`."""
    former_names = deployments[deployment].former_names if deployment in deployments else ()
    return [image_id.with_deployment(name) for name in (deployment, *former_names)]


def compute_unnumbered_candidates(
    query: DuplicateQuery, times: Iterable[datetime | None], deployments: Deployments
) -> ContentCandidates:
    """Compute the other ids that the input's content has at each of `times`, with no object number."""
    deployment = query.exposure.deployment
    candidates: ContentCandidates = {}
    for time in times:
        computed_id = ImageId.compute(deployment, time, None, query.content_hash)
        for candidate_id in list_ids_under_all_names(computed_id, deployment, deployments):
            if candidate_id != query.exposure.image_id:
                candidates[candidate_id] = query.content_hash
    return candidates


def _list_id_times_without_metadata(query: DuplicateQuery) -> list[datetime | None]:
    """Return the times that the input's id would have without its name, its metadata or its table."""
    metadata = query.identified.metadata
    times: list[datetime | None] = []
    if query.exposure.evidence not in (Evidence.NONE, Evidence.SENDER):
        times.append(None)
    is_numbered_by_record = query.identified.record.object_number and not metadata.object_number
    if is_numbered_by_record and metadata.time not in times:
        times.append(metadata.time)
    return times


def _list_original_ids(query: DuplicateQuery, deployments: Deployments) -> list[str]:
    """Return the ids that the input had before it was exported, or that an earlier release gave it."""
    record = query.identified.record
    metadata = query.identified.metadata
    if query.original_id:
        renamed_ids = list_ids_under_all_names(query.original_id, record.deployment, deployments)
        return [query.original_id, *renamed_ids]
    if record.time and metadata.time and not metadata.object_number:
        # A file whose own time an earlier release could not read was stored under its record's time.
        record_time = normalize_record_time(record.time)
        earlier_id = ImageId.compute(record.deployment, record_time, record.object_number, query.content_hash)
        return list_ids_under_all_names(earlier_id, record.deployment, deployments)
    return []


def _follow_alias_chains(alias_ids: Sequence[str], alias_chains: dict[str, list[str]]) -> list[str]:
    """Return every target to which one of `alias_ids` leads."""
    return [target_id for alias_id in alias_ids for target_id in alias_chains.get(alias_id, ())]


def _match_content_hashes(queries: Sequence[DuplicateQuery], rows: pa.Table) -> dict[str, set[str]]:
    """Return, by input id, the ids among one deployment's `rows` that have the input's content hash."""
    is_exhaustive = len(rows) <= MAX_EXHAUSTIVE_ROWS
    # In an exhaustive search, all rows and inputs share one group.
    query_groups = ["" if is_exhaustive else get_image_stem(query.exposure.source) for query in queries]
    if not is_exhaustive:
        rows = rows.filter(pc.is_in(rows["stem"], pa.array(query_groups)))
    matchers_by_group = defaultdict(list)
    for row in rows.to_pylist():
        row_group = "" if is_exhaustive else row["stem"]
        matchers_by_group[row_group].append((row["image_id"], _build_row_hash_matcher(row)))
    return {
        query.exposure.image_id: {
            image_id for image_id, is_match in matchers_by_group[group] if is_match(query.content_hash)
        }
        for query, group in zip(queries, query_groups, strict=True)
    }


def _build_row_hash_matcher(row: Row) -> Callable[[str], bool]:
    """Return a test of whether the id of a row of `predictions` was computed from a content hash."""
    metadata = recover_stored_metadata(row)
    # A table's object id is both the `source` and the object number.
    record_number = row["source"] if get_record_policy(row["instrument"]).has_loose_files else None
    object_number = metadata.object_number or record_number
    return ImageId(row["image_id"]).build_content_hash_matcher(metadata.time, object_number)
