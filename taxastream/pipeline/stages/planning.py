"""Stage 1, plan: gives each input its id, and selects those that still need to be classified.

A plan only saves work. Other writers may commit while it is being classified, so the commit checks again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from taxastream.catalog.redirects import DeploymentRedirects
from taxastream.core.clock import SYSTEM_CLOCK, Clock
from taxastream.core.logging import logger
from taxastream.domain.image_id import ImageId
from taxastream.domain.records import AnyInputRecord, DetectionUpdate, ImageRecord, Record, SampleRecord
from taxastream.pipeline.duplicates import DuplicateMatch, DuplicateResolver
from taxastream.pipeline.identification import IdentifiedRecord, identify_record
from taxastream.pipeline.pending_boxes import (
    AMBIGUOUS_FRAME_REASON,
    MISSING_FRAME_REASON,
    PendingBoxes,
    add_screenings,
    build_pending_reject_row,
)
from taxastream.sources.files import PathIndex, read_image_file
from taxastream.storage.repository_set import RepositorySet
from taxastream.storage.schemas import Row

_FRAME_INDEX_TTL_S = 30
_EXPIRED_FRAME_REASON = "its stored copy has expired; give the frames as well"


@dataclass(frozen=True, kw_only=True)
class BatchPlan:
    inputs: list[IdentifiedRecord]
    """Every input under the id that it computes. A detection update has the id of its stored frame."""
    inputs_to_classify: list[IdentifiedRecord]
    """Those that are not stored, or that bring new boxes for a stored frame."""
    matches: dict[str, DuplicateMatch]
    """By input id, the duplicates that could be recognised before classification."""
    samples: list[SampleRecord]
    file_records: list[AnyInputRecord]
    """The image records and read failures, before pending boxes were attached to them."""
    attached_reject_ids: set[str]
    """The rejects whose pending boxes were attached to `file_records`."""
    replaced_reject_ids: set[str]
    """The rejects with pending boxes that a detection update of this batch replaces."""
    unmatched_reject_rows: list[Row]
    """New rejects, for the detection updates that match no single stored frame."""
    requested_deployments: set[str]
    """The deployment names as the records gave them."""
    redirects: dict[str, str]
    """The new name of each of `requested_deployments` that has been renamed."""


@dataclass(frozen=True)
class _MatchedUpdates:
    inputs: list[IdentifiedRecord]
    replaced_reject_ids: set[str]
    unmatched_reject_rows: list[Row]


class BatchPlanner:
    """One thread uses it at a time. The commit stage shares its `duplicate_resolver` and `pending_boxes`."""

    def __init__(
        self,
        repositories: RepositorySet,
        *,
        can_read_original_files: bool = False,
        should_follow_renames: bool = True,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        """Plan against the tables of `repositories`.

        Args:
            can_read_original_files: Whether a detection update may read its frame from the frame's `source`
                path. False for messages, which must not make this process read files.
            should_follow_renames: Whether records under a deployment's former name get its new name.
        """
        self._repositories = repositories
        self._can_read_original_files = can_read_original_files
        self._redirects = DeploymentRedirects(repositories) if should_follow_renames else None
        self._reported_renames: set[str] = set()
        self._frame_index = _StoredFrameIndex(repositories, clock)
        self.duplicate_resolver = DuplicateResolver(repositories)
        self.pending_boxes = PendingBoxes(repositories.rejects)

    def plan_batch(self, records: Sequence[Record]) -> BatchPlan:
        requested_deployments = {record.deployment for record in records}
        redirects = self._find_redirects(requested_deployments)
        if redirects:
            records = [
                replace(record, deployment=redirects.get(record.deployment, record.deployment))
                for record in records
            ]
        file_records: list[AnyInputRecord] = []
        updates = []
        samples = []
        for record in records:
            if isinstance(record, SampleRecord):
                samples.append(record)
            elif isinstance(record, DetectionUpdate):
                updates.append(record)
            else:
                file_records.append(record)

        boxed_records, attached_reject_ids = self.pending_boxes.attach_boxes(file_records)
        file_inputs = identify_with_former_names(boxed_records, self._repositories)
        stored_ids = self._repositories.predictions.find_stored_keys(
            {identified.image_id for identified in file_inputs}
        )
        matches = self.duplicate_resolver.match_before_classification(
            [identified for identified in file_inputs if identified.image_id not in stored_ids]
        )
        stored_ids.update(match.target.image_id for match in matches.values())

        if file_records:
            self._frame_index.clear_cache()
        matched_updates = self._match_updates_to_frames(updates)
        stored_ids.update(identified.image_id for identified in matched_updates.inputs)

        inputs = file_inputs + matched_updates.inputs
        selected_inputs = self._select_inputs_to_classify(assign_target_ids(inputs, matches), stored_ids)
        return BatchPlan(
            inputs=inputs,
            inputs_to_classify=self._load_frame_data(selected_inputs),
            matches=matches,
            samples=samples,
            file_records=file_records,
            attached_reject_ids=attached_reject_ids,
            replaced_reject_ids=matched_updates.replaced_reject_ids,
            unmatched_reject_rows=matched_updates.unmatched_reject_rows,
            requested_deployments=requested_deployments,
            redirects=redirects,
        )

    def has_changed_redirects(self, plan: BatchPlan) -> bool:
        """Return whether one of the plan's deployments has been renamed or declared anew since planning."""
        return self._find_redirects(plan.requested_deployments) != plan.redirects

    def has_new_pending_boxes(self, plan: BatchPlan) -> bool:
        """Return whether boxes for one of the plan's frames have been stored as rejects since planning."""
        _, reject_ids = self.pending_boxes.attach_boxes(plan.file_records)
        return bool(reject_ids - plan.attached_reject_ids)

    def find_applicable_updates(self, deployment: str) -> list[DetectionUpdate]:
        """Return the pending updates whose frame is stored, as after a crash or a race with its writer."""
        paths = self.pending_boxes.list_missing_frame_paths(deployment)
        if not paths:
            return []
        self._frame_index.clear_cache()
        return [
            self.pending_boxes.get_newest_update(deployment, path)
            for path in paths
            if len(self._frame_index.find_frames(deployment, path)) == 1
        ]

    def _find_redirects(self, deployments: set[str]) -> dict[str, str]:
        redirects = self._redirects.find_new_names(deployments) if self._redirects else {}
        for old_name in redirects.keys() - self._reported_renames:
            self._reported_renames.add(old_name)
            logger.warning(
                f"The deployment {old_name!r} was renamed, so its images are stored under "
                f"{redirects[old_name]!r}. If they come from another instrument, declare {old_name!r} again "
                "with `taxastream deployments set`."
            )
        return redirects

    def _match_updates_to_frames(self, updates: Sequence[DetectionUpdate]) -> _MatchedUpdates:
        """Give each update the id of the stored frame whose path ends with the update's `source`."""
        inputs = []
        replaced_reject_ids: set[str] = set()
        unmatched_reject_rows = []
        # The index holds one deployment at a time.
        for update in sorted(updates, key=lambda update: update.deployment):
            frame_rows = self._frame_index.find_frames(update.deployment, update.source)
            record: AnyInputRecord
            if len(frame_rows) == 1:
                record, reject_ids = self.pending_boxes.merge_pending_screenings(update)
                replaced_reject_ids.update(reject_ids)
            else:
                reason = AMBIGUOUS_FRAME_REASON if frame_rows else MISSING_FRAME_REASON
                unmatched_reject_rows.append(build_pending_reject_row(update, reason))
                # Any of these frames may be the one that shows a person, so all get the screenings.
                record = add_screenings(ImageRecord(update.deployment, "", b""), [update])
            for row in frame_rows:
                inputs.append(
                    IdentifiedRecord(ImageId(row["image_id"]), replace(record, source=row["source"]))
                )
        return _MatchedUpdates(inputs, replaced_reject_ids, unmatched_reject_rows)

    def _select_inputs_to_classify(
        self, inputs: Sequence[IdentifiedRecord], stored_ids: set[str]
    ) -> list[IdentifiedRecord]:
        """Return the inputs that are not stored or that have new boxes, each with its model name."""
        deployments = self._repositories.deployments.load_deployments()
        deployment_names = {identified.record.deployment for identified in inputs}
        model_names = {name: deployments[name].model for name in deployment_names}
        boxed_ids = {identified.image_id for identified in inputs if identified.record.boxes is not None}
        stored_boxes_ids = self._repositories.predictions.read_boxes_ids(stored_ids & boxed_ids)
        return [
            replace(identified, model_name=model_names[identified.record.deployment])
            for identified in inputs
            if identified.image_id not in stored_ids
            or identified.boxes_id not in (None, stored_boxes_ids.get(identified.image_id))
        ]

    def _load_frame_data(self, inputs: list[IdentifiedRecord]) -> list[IdentifiedRecord]:
        """Turn each detection update among `inputs` into an image record with its frame's bytes."""
        frame_ids = {
            identified.image_id for identified in inputs if isinstance(identified.record, DetectionUpdate)
        }
        if not frame_ids:
            return inputs
        stored_copies = {
            row["image_id"]: row["bytes"] for row in self._repositories.images.read_images(frame_ids)
        }
        return [
            self._attach_frame_data(identified, stored_copies.get(identified.image_id))
            if isinstance(identified.record, DetectionUpdate)
            else identified
            for identified in inputs
        ]

    def _attach_frame_data(self, update: IdentifiedRecord, stored_copy: bytes | None) -> IdentifiedRecord:
        """Prefer the original file, since the stored copy may be reduced. With neither, the update fails."""
        record = update.record
        if self._can_read_original_files:
            file_record = read_image_file(Path(record.source), record.deployment)
            [original] = identify_with_former_names([file_record], self._repositories)
            if original.image_id == update.image_id:
                record = record.replace_data(original.record.data)
                return replace(update, record=record, content_hash=original.content_hash)
        if stored_copy is None:
            return replace(update, record=record.to_failure(_EXPIRED_FRAME_REASON))
        return replace(update, record=record.replace_data(stored_copy))


class _StoredFrameIndex:
    """Finds stored frames by path. It caches one deployment, for the next batches of a detector's file."""

    def __init__(self, repositories: RepositorySet, clock: Clock) -> None:
        self._repositories = repositories
        self._clock = clock
        self._cached_deployment: str | None = None
        self._expires_at = 0.0
        self._path_index: PathIndex[Row] = PathIndex(())

    def find_frames(self, deployment: str, path_suffix: str) -> list[Row]:
        """Return `image_id` and `source` of each frame whose path, or whose duplicate's path, matches."""
        if deployment != self._cached_deployment or self._clock.monotonic() > self._expires_at:
            self._path_index = self._build_path_index(deployment)
            self._cached_deployment = deployment
            self._expires_at = self._clock.monotonic() + _FRAME_INDEX_TTL_S
        return self._path_index.find_by_suffix(path_suffix)

    def clear_cache(self) -> None:
        self._cached_deployment = None
        self._path_index = PathIndex(())

    def _build_path_index(self, deployment: str) -> PathIndex[Row]:
        frames = self._repositories.predictions.read_by_deployment(deployment, ["source", "image_id"])
        rows_by_id = {row["image_id"]: row for row in frames.to_pylist()}
        return PathIndex(
            (row["source"], rows_by_id[row["image_id"]])
            for row in chain(rows_by_id.values(), self._repositories.aliases.list_sources())
            if row["image_id"] in rows_by_id
        )


def identify_with_former_names(
    records: Sequence[AnyInputRecord], repositories: RepositorySet
) -> list[IdentifiedRecord]:
    """Identify `records`. An image that was stored before its deployment was renamed keeps that id."""
    inputs = [identify_record(record) for record in records]
    deployments = repositories.deployments.load_deployments()
    current_ids_by_former_id: dict[str, ImageId] = {
        identified.image_id.with_deployment(former_name): identified.image_id
        for identified in inputs
        if identified.record.deployment in deployments
        for former_name in deployments[identified.record.deployment].former_names
    }
    if not current_ids_by_former_id:
        return inputs
    stored_ids = {
        current_ids_by_former_id[former_id]: ImageId(former_id)
        for former_id in repositories.predictions.find_stored_keys(current_ids_by_former_id.keys())
    }
    return [
        replace(identified, image_id=stored_ids.get(identified.image_id, identified.image_id))
        for identified in inputs
    ]


def assign_target_ids(
    inputs: Sequence[IdentifiedRecord], matches: Mapping[str, DuplicateMatch]
) -> list[IdentifiedRecord]:
    """Return `inputs` with each duplicate under the id of the image that it matches."""
    return [
        replace(identified, image_id=matches[identified.image_id].target.image_id)
        if identified.image_id in matches
        else identified
        for identified in inputs
    ]
