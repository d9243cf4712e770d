"""Finds the image that an input duplicates under another id, in the tables or in the input's own batch.

`duplicate_candidates` proposes ids, and `exposures` holds the rule for images with equal content.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from taxastream.domain.deployment import Deployments
from taxastream.domain.image_id import ImageId
from taxastream.domain.records import ReadFailure
from taxastream.media.hashing import is_distinctive
from taxastream.pipeline.duplicate_candidates import (
    CandidateFinder,
    Candidates,
    ContentCandidates,
    DuplicateQuery,
    compute_unnumbered_candidates,
    list_ids_under_all_names,
)
from taxastream.pipeline.exposures import EXPOSURE_COLUMNS, Evidence, Exposure, is_same_exposure
from taxastream.pipeline.identification import IdentifiedRecord
from taxastream.storage.delta_tables import translate_damage_errors
from taxastream.storage.exposure_lookup import ExposureLookup
from taxastream.storage.repository_set import RepositorySet
from taxastream.storage.schemas import Row

_SEARCHED_TABLES = ("predictions", "images", "image_aliases")
_MAX_CACHED_CONTENT_HASHES = 10_000
_MAX_CLOCK_SHIFTS = 16
_ANY_DEPLOYMENT = ""

type _ScopedKey = tuple[str, str]
"""A deployment, and an id or a unique name within it."""


@dataclass(frozen=True, slots=True)
class DuplicateMatch:
    duplicate: Exposure
    """The input, which gets no prediction of its own."""
    target: Exposure
    """The image that counts for both."""
    is_alias_stored: bool = False
    is_adoption: bool = False
    """`target` was stored with no time or no number, and gains those of `duplicate`."""

    @property
    def clock_shift(self) -> timedelta | None:
        """By how much a tool has moved the time in the duplicate's metadata, or None if it has not."""
        duplicate = self.duplicate
        target = self.target
        is_retimable = duplicate.evidence is Evidence.FILE_TIME and target.has_only_editable_time
        if not (is_retimable and duplicate.clock_reading and target.clock_reading):
            return None
        return duplicate.clock_reading - target.clock_reading or None


class DuplicateResolver:
    """One thread uses it at a time. It reads `predictions` at the version that the caller has loaded."""

    def __init__(self, repositories: RepositorySet) -> None:
        self._repositories = repositories
        self._lookup = ExposureLookup(repositories, EXPOSURE_COLUMNS)
        self._candidate_finder = CandidateFinder(self._lookup, repositories.aliases)
        self._distinctive_content_hashes: set[str] = set()
        self._uniform_content_hashes: set[str] = set()
        self._clock_shifts_by_deployment: dict[str, set[timedelta]] = defaultdict(set)

    def match_before_classification(self, inputs: Sequence[IdentifiedRecord]) -> dict[str, DuplicateMatch]:
        """Return, by input id, the matches that save a classification. They are not all the matches.

        It decodes only content that is already stored, because an unseen image could crash this process.
        """
        # Crops are most of a stream and cheap to classify, so only the final check examines them.
        queries = _build_ranked_queries(
            [
                identified
                for identified in inputs
                if identified.record.original_id
                or (identified.metadata.time and not identified.metadata.object_number)
            ]
        )
        if not queries:
            return {}
        with translate_damage_errors(self._repositories.location, _SEARCHED_TABLES):
            deployments = self._repositories.deployments.load_deployments()
            all_candidates = self._candidate_finder.find_candidates(
                queries, deployments, self._uniform_content_hashes, is_exhaustive=False
            )
            return self._match_stored_images(all_candidates, is_exhaustive=False)

    def match_after_classification(self, inputs: Sequence[IdentifiedRecord]) -> dict[str, DuplicateMatch]:
        """Return, by input id, the stored image or the other one of `inputs` that each input duplicates."""
        queries = _build_ranked_queries(inputs)
        if not queries:
            return {}
        with translate_damage_errors(self._repositories.location, _SEARCHED_TABLES):
            deployments = self._repositories.deployments.load_deployments()
            all_candidates = self._candidate_finder.find_candidates(
                queries, deployments, self._uniform_content_hashes, is_exhaustive=True
            )
            matches = self._match_stored_images(all_candidates, is_exhaustive=True)
            matches |= self._match_within_batch(_select_unmatched_candidates(all_candidates, matches))

            # The clock shifts that distinctive frames have just revealed can identify uniform ones.
            shifted = self._add_clock_shift_candidates(
                _select_unmatched_candidates(all_candidates, matches), deployments
            )
            matches |= self._match_stored_images(shifted, is_exhaustive=False)
            matches |= self._match_within_batch(_select_unmatched_candidates(shifted, matches))

        # A target in this batch may have turned out to be a duplicate itself.
        for input_id, match in matches.items():
            if match.target.image_id in matches:
                matches[input_id] = replace(match, target=matches[match.target.image_id].target)
        return matches

    def find_export_originals(self, references: Collection[_ScopedKey]) -> dict[_ScopedKey, Exposure]:
        """Return the stored image, if any, for each (deployment, `original_id`) that an export names."""
        if not references:
            return {}
        deployments = self._repositories.deployments.load_deployments()
        ids_by_reference = {}
        bare_ids = set()
        for deployment, id_text in references:
            original_id = ImageId(id_text)
            renamed_ids = list_ids_under_all_names(original_id, deployment, deployments)
            ids_by_reference[deployment, id_text] = [original_id, *renamed_ids]
            # An export that withholds the deployment leaves its hash out of the id.
            if ImageId.parse(id_text) and not original_id.deployment_hash:
                bare_ids.add(original_id.with_deployment(_ANY_DEPLOYMENT))
        rows = self._lookup.read_by_id(set().union(*ids_by_reference.values()))
        rows += self._lookup.read_under_any_deployment(bare_ids)
        rows_by_id = {row["image_id"]: row for row in rows}
        rows_by_base_id = {ImageId(row["image_id"]).base_id: row for row in rows}

        originals = {}
        for (deployment, id_text), image_ids in ids_by_reference.items():
            row = _get_first_stored_row(image_ids, rows_by_id) or rows_by_base_id.get(id_text)
            if row:
                originals[deployment, id_text] = Exposure.from_stored_row(row)
        return originals

    def find_retimed_copies(self, inputs: Sequence[IdentifiedRecord]) -> dict[str, str]:
        """Return, by input id, another deployment that has stored the same frame with another time."""
        all_queries = (DuplicateQuery.from_input(identified) for identified in inputs)
        queries = [query for query in all_queries if query.exposure.has_only_editable_time]
        content_hits = self._candidate_finder.find_by_content(queries, self._uniform_content_hashes)
        rows_by_id = self._read_rows_by_id(set().union(*content_hits.values()))
        return {
            query.exposure.image_id: stored.deployment
            for query in queries
            for stored in _iterate_stored_candidates(
                content_hits.get(query.exposure.image_id, {}), rows_by_id
            )
            if stored.deployment != query.exposure.deployment and self._is_same_exposure(query, stored)
        }

    def _match_stored_images(
        self, all_candidates: Sequence[Candidates], *, is_exhaustive: bool
    ) -> dict[str, DuplicateMatch]:
        """Match each input by a stored alias, else by an id or a unique name, else by its content.

        Args:
            is_exhaustive: Also allow adoptions, and search for the exported files of samples' images.
        """
        queries = [candidates.query for candidates in all_candidates]
        candidate_ids: set[str] = set()
        for candidates in all_candidates:
            candidate_ids.update(
                candidates.alias_target_ids, candidates.original_ids, candidates.content_candidates
            )
        rows_by_id = self._read_rows_by_id(candidate_ids)
        originals = self.find_export_originals(
            {(query.exposure.deployment, query.original_id) for query in queries if query.original_id}
        )
        exposures_by_name = self._read_exposures_by_unique_name(queries, should_include_sampled=is_exhaustive)
        if not (rows_by_id or originals or exposures_by_name):
            return {}
        claimant_ids = self._repositories.aliases.get_claimants(rows_by_id)

        matches: dict[str, DuplicateMatch] = {}
        for candidates in all_candidates:
            exposure = candidates.query.exposure
            match = (
                _match_by_alias(candidates, rows_by_id, claimant_ids)
                or _match_by_id_or_name(candidates, rows_by_id, originals, exposures_by_name)
                or self._match_by_content(candidates, rows_by_id, claimant_ids, can_adopt=is_exhaustive)
            )
            if not match or match.target.image_id == exposure.image_id:
                continue
            if match.is_adoption:
                claimant_ids[match.target.image_id] = exposure.image_id
            matches[exposure.image_id] = match
            self._record_clock_shift(match)
        return matches

    def _match_by_content(
        self,
        candidates: Candidates,
        rows_by_id: Mapping[str, Row],
        claimant_ids: Mapping[str, str],
        *,
        can_adopt: bool,
    ) -> DuplicateMatch | None:
        query = candidates.query
        exposure = query.exposure
        for stored in _iterate_stored_candidates(candidates.content_candidates, rows_by_id):
            if stored.deployment != exposure.deployment:
                continue
            if not _has_more_evidence(query, stored):
                if self._is_same_exposure(query, stored):
                    return DuplicateMatch(exposure, stored)
                continue
            # Only one of several inputs with equal content can be the image that was stored undescribed.
            is_claimed_by_other = claimant_ids.get(stored.image_id, exposure.image_id) != exposure.image_id
            if is_claimed_by_other:
                if exposure.has_only_editable_time and self._is_content_distinctive(query):
                    return DuplicateMatch(exposure, stored)
            elif can_adopt and (
                exposure.evidence is Evidence.SENDER or self._is_same_exposure(query, stored)
            ):
                return DuplicateMatch(exposure, stored, is_adoption=True)
        return None

    def _match_within_batch(self, all_candidates: Sequence[Candidates]) -> dict[str, DuplicateMatch]:
        """Match each input with an earlier one, in the order of `_build_ranked_queries`."""
        matches: dict[str, DuplicateMatch] = {}
        targets_by_key: dict[_ScopedKey, Exposure] = {}
        targets_by_content: dict[_ScopedKey, list[Exposure]] = defaultdict(list)
        for candidates in all_candidates:
            query = candidates.query
            exposure = query.exposure
            keys = _list_identifying_keys(query)
            equal_content_targets = targets_by_content[exposure.deployment, query.content_hash]
            target = next((targets_by_key[key] for key in keys if key in targets_by_key), None)
            if not target and query.needs_content_search:
                target = next(
                    (earlier for earlier in equal_content_targets if self._is_same_exposure(query, earlier)),
                    None,
                )
            if target:
                matches[exposure.image_id] = DuplicateMatch(exposure, target)
                self._record_clock_shift(matches[exposure.image_id])
            else:
                targets_by_key |= dict.fromkeys([*keys, (_ANY_DEPLOYMENT, exposure.image_id)], exposure)
                equal_content_targets.append(exposure)
        return matches

    def _add_clock_shift_candidates(
        self, all_candidates: Sequence[Candidates], deployments: Deployments
    ) -> list[Candidates]:
        """Return the frames of deployments with known clock shifts, with their ids before each shift."""
        extended_candidates = []
        for candidates in all_candidates:
            exposure = candidates.query.exposure
            shifts = self._clock_shifts_by_deployment.get(exposure.deployment)
            if not (shifts and exposure.has_only_editable_time and exposure.clock_reading):
                continue
            unshifted_times = [exposure.clock_reading - shift for shift in shifts]
            unshifted = compute_unnumbered_candidates(candidates.query, unshifted_times, deployments)
            extended_candidates.append(
                candidates._replace(content_candidates=candidates.content_candidates | unshifted)
            )
        return extended_candidates

    def _read_rows_by_id(self, image_ids: Collection[str]) -> dict[str, Row]:
        return {row["image_id"]: row for row in self._lookup.read_by_id(image_ids)}

    def _read_exposures_by_unique_name(
        self, queries: Sequence[DuplicateQuery], *, should_include_sampled: bool
    ) -> dict[_ScopedKey, Exposure]:
        """Return, by deployment and unique name, the stored images that may have the name of an input."""
        named = [query.exposure for query in queries if query.exposure.unique_name]
        rows = self._lookup.read_by_second(
            [exposure.image_id for exposure in named if not exposure.sample_id]
        )
        # A sample's own images are stored under their ids, so only its exported files need a search. That
        # seldom finds any, and is left to the final check.
        if should_include_sampled:
            sampled_ids = [exposure.image_id for exposure in named if exposure.sample_id]
            rows += self._lookup.read_unsampled_by_second(sampled_ids)
        stored_exposures = (Exposure.from_stored_row(row) for row in rows)
        return {
            (stored.deployment, stored.unique_name): stored
            for stored in stored_exposures
            if stored.unique_name
        }

    def _is_same_exposure(self, query: DuplicateQuery, other: Exposure) -> bool:
        shifts = self._clock_shifts_by_deployment[query.exposure.deployment]
        return is_same_exposure(query.exposure, other, lambda: self._is_content_distinctive(query), shifts)

    def _is_content_distinctive(self, query: DuplicateQuery) -> bool:
        distinctive_hashes = self._distinctive_content_hashes
        uniform_hashes = self._uniform_content_hashes
        if query.content_hash not in distinctive_hashes and query.content_hash not in uniform_hashes:
            if len(distinctive_hashes) + len(uniform_hashes) >= _MAX_CACHED_CONTENT_HASHES:
                distinctive_hashes.clear()
                uniform_hashes.clear()
            cache = distinctive_hashes if is_distinctive(query.identified.record.data) else uniform_hashes
            cache.add(query.content_hash)
        return query.content_hash in distinctive_hashes

    def _record_clock_shift(self, match: DuplicateMatch) -> None:
        shift = match.clock_shift
        shifts = self._clock_shifts_by_deployment[match.duplicate.deployment]
        if shift and len(shifts) < _MAX_CLOCK_SHIFTS:
            shifts.add(shift)


def _build_ranked_queries(inputs: Sequence[IdentifiedRecord]) -> list[DuplicateQuery]:
    """Return a query for the first readable input of each id, with the best described ones first.

    Of the duplicates within a batch, the first in this order is stored.
    """
    first_inputs_by_id = {
        identified.image_id: identified
        for identified in reversed(inputs)
        if identified.record.data and not isinstance(identified.record, ReadFailure)
    }
    queries = [DuplicateQuery.from_input(identified) for identified in reversed(first_inputs_by_id.values())]
    return sorted(queries, key=_compute_target_rank)


def _compute_target_rank(query: DuplicateQuery) -> tuple[bool, ...]:
    exposure = query.exposure
    is_undescribed = exposure.evidence is Evidence.NONE
    is_exported = query.original_id is not None
    is_unnumbered = exposure.evidence is not Evidence.OBJECT_NUMBER
    return is_undescribed, is_exported, is_unnumbered, not exposure.sample_id


def _select_unmatched_candidates(
    all_candidates: Sequence[Candidates], matched_ids: Collection[str]
) -> list[Candidates]:
    return [
        candidates for candidates in all_candidates if candidates.query.exposure.image_id not in matched_ids
    ]


def _list_identifying_keys(query: DuplicateQuery) -> list[_ScopedKey]:
    """Return the names and ids whose equality proves one exposure, whatever the content."""
    exposure = query.exposure
    keys = [(exposure.deployment, exposure.unique_name)] if exposure.unique_name else []
    keys.append((exposure.deployment, (query.original_id or exposure.image_id).base_id))
    if query.original_id:
        keys.append((_ANY_DEPLOYMENT, query.original_id))
    return keys


def _match_by_alias(
    candidates: Candidates, rows_by_id: Mapping[str, Row], claimant_ids: Mapping[str, str]
) -> DuplicateMatch | None:
    row = _get_first_stored_row(candidates.alias_target_ids, rows_by_id)
    if not row:
        return None
    query = candidates.query
    target = Exposure.from_stored_row(row)
    # A crash between the alias and the update of the description leaves an adoption to be finished.
    is_claimant = claimant_ids.get(target.image_id) == query.exposure.image_id
    is_adoption = is_claimant and _has_more_evidence(query, target)
    return DuplicateMatch(query.exposure, target, is_alias_stored=True, is_adoption=is_adoption)


def _match_by_id_or_name(
    candidates: Candidates,
    rows_by_id: Mapping[str, Row],
    export_originals: Mapping[_ScopedKey, Exposure],
    exposures_by_name: Mapping[_ScopedKey, Exposure],
) -> DuplicateMatch | None:
    query = candidates.query
    exposure = query.exposure
    target = export_originals.get((exposure.deployment, query.original_id or ""))
    if not target:
        row = _get_first_stored_row(candidates.original_ids, rows_by_id)
        target = Exposure.from_stored_row(row) if row else None
    if not target:
        target = exposures_by_name.get((exposure.deployment, exposure.unique_name or ""))
    return DuplicateMatch(exposure, target) if target else None


def _has_more_evidence(query: DuplicateQuery, stored: Exposure) -> bool:
    """Return whether the input has a time or an object number that the stored image lacks."""
    if stored.evidence is Evidence.NONE:
        return query.exposure.evidence is not Evidence.NONE
    return stored.evidence is Evidence.FILE_TIME and bool(query.identified.record.object_number)


def _get_first_stored_row(image_ids: Iterable[str], rows_by_id: Mapping[str, Row]) -> Row | None:
    return next((rows_by_id[image_id] for image_id in image_ids if image_id in rows_by_id), None)


def _iterate_stored_candidates(
    content_candidates: ContentCandidates, rows_by_id: Mapping[str, Row]
) -> Iterator[Exposure]:
    for image_id, content_hash in content_candidates.items():
        if image_id in rows_by_id:
            yield Exposure.from_stored_row(rows_by_id[image_id], content_hash)
