"""Stage 5, commit: stores a classified batch so that each exposure counts once, whoever else is writing.

A crash at any step leaves the offsets behind, so the batch comes again, and each step skips what it has
already stored.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from taxastream.core.logging import logger
from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream.domain.image_id import ImageId
from taxastream.domain.records import SampleRecord
from taxastream.pipeline.clock_hints import ClockHints
from taxastream.pipeline.duplicates import DuplicateMatch
from taxastream.pipeline.exposures import Evidence, Exposure, get_original_id, parse_id_from_file_name
from taxastream.pipeline.identification import IdentifiedRecord
from taxastream.pipeline.rejects import PlaceholderRejects
from taxastream.pipeline.stages.planning import BatchPlan, BatchPlanner, assign_target_ids
from taxastream.sources.registry import get_auxiliary_images, get_file_policy
from taxastream.storage.repositories.aliases import Alias
from taxastream.storage.repositories.annotations import build_label_row, build_screening_rows
from taxastream.storage.repositories.samples import compute_sample_key
from taxastream.storage.schemas import LABELS, REJECTS, SCREENINGS, Row
from taxastream.storage.writer import BatchRows, BatchWriter

type _Matches = Mapping[str, DuplicateMatch]
"""By the id that each duplicate input computes."""


class StalePlanError(Exception):
    """Another writer has stored something that changes the plan. No prediction or offset was committed."""


@dataclass(frozen=True)
class CommitResult:
    plan: BatchPlan
    new_predictions: pa.Table
    """The predictions that were added or that replaced another."""
    reject_count: int
    samples: list[SampleRecord]
    """The plan's samples, without those of an export that was read back."""


class BatchCommitter:
    """One thread uses it at a time: the one that uses `planner`."""

    def __init__(self, writer: BatchWriter, planner: BatchPlanner, default_model_name: str) -> None:
        self._writer = writer
        self._default_model_name = default_model_name
        self._repositories = writer.repositories
        self._planner = planner
        self._resolver = planner.duplicate_resolver
        self._placeholder_rejects = PlaceholderRejects(writer.repositories.rejects)
        self.clock_hints = ClockHints()

    def commit_batch(self, plan: BatchPlan, rows: BatchRows, next_offsets: Mapping[str, int]) -> CommitResult:
        """Store `rows` and `next_offsets`, or raise `StalePlanError` if the batch must be planned again."""
        predictions = self._repositories.predictions
        if self._planner.has_changed_redirects(plan) or self._planner.has_new_pending_boxes(plan):
            raise StalePlanError

        # 1. Check for duplicates, in the newest `predictions` and among the batch's own images.
        classified_ids = set(rows.predictions["image_id"].to_pylist())
        new_ids = classified_ids - predictions.find_stored_keys(classified_ids)
        checked_version = predictions.loaded_version
        new_inputs = [identified for identified in plan.inputs if identified.image_id in new_ids]
        late_matches = self._resolver.match_after_classification(new_inputs)
        matches = plan.matches | late_matches

        # 2. Store claims, samples and aliases, and give stored images what their duplicates add.
        self._claim_adopted_images(matches)
        samples = self._store_samples(plan)
        self._store_aliases(plan.inputs, matches, new_ids)
        self._update_descriptions(plan.inputs, matches, new_ids)
        self._declare_missing_model(rows.predictions)

        # 3. Commit the rows with the offsets. If another writer has committed since step 1, the check runs
        # again inside the transaction.
        def validate_plan(added_predictions: pa.Table) -> None:
            if self._planner.has_changed_redirects(plan):
                raise StalePlanError
            if predictions.loaded_version == checked_version:
                return
            added_ids = set(added_predictions["image_id"].to_pylist())
            added_inputs = [identified for identified in new_inputs if identified.image_id in added_ids]
            if self._resolver.match_after_classification(added_inputs):
                raise StalePlanError

        rows = _drop_duplicate_rows(rows, late_matches, new_inputs)
        rows = _add_rows_from_plan(rows, plan, matches)
        new_predictions = self._writer.commit_batch(rows, next_offsets, validate_plan)

        # 4. Close the rejects that this batch has resolved.
        self._placeholder_rejects.remove_resolved_rejects(plan.file_records)
        self._repositories.rejects.remove_keys(plan.attached_reject_ids | plan.replaced_reject_ids)
        if matches:
            self.clock_hints.add_matches(matches.values(), self._repositories.deployments.load_deployments())
        return CommitResult(plan, new_predictions, len(rows.rejects), samples)

    def _claim_adopted_images(self, matches: _Matches) -> None:
        """Raise `StalePlanError` if another input has claimed one of the adopted images first."""
        claimant_ids: dict[str, str] = {
            match.target.image_id: input_id for input_id, match in matches.items() if match.is_adoption
        }
        if not self._repositories.aliases.claim_images(claimant_ids):
            raise StalePlanError

    def _declare_missing_model(self, predictions: pa.Table) -> None:
        """Give this run's model name to the deployments with no model, whose rows cannot record it."""
        model_name = self._default_model_name
        if model_name == DEFAULT_MODEL_NAME or not predictions["model_version"].null_count:
            return
        backlog_rows = predictions.filter(pc.field("model_version").is_null())
        deployments = self._repositories.deployments.load_deployments()
        for name in backlog_rows["deployment"].unique().to_pylist():
            if not deployments[name].model:
                deployment = deployments[name].model_copy(update={"model": model_name})
                self._repositories.deployments.store_deployments([deployment])
                logger.info(f"Set model={model_name} for {name!r}, so that model will classify its images.")

    def _store_samples(self, plan: BatchPlan) -> list[SampleRecord]:
        """Store the plan's samples, and return those that were stored.

        An export that is read back must not replace or double the samples from which it was made.
        """
        references = {
            (sample.deployment, sample.original_id) for sample in plan.samples if sample.original_id
        }
        originals = self._resolver.find_export_originals(references)
        batch_base_ids = set()
        if references:
            batch_base_ids = {
                identified.image_id.base_id for identified in plan.inputs if not get_original_id(identified)
            }

        samples = []
        for sample in plan.samples:
            original_id = ImageId(sample.original_id or "")
            original = originals.get((sample.deployment, original_id))
            is_original_stored = original is not None and not self._is_part_of_export(original, sample)
            if not (is_original_stored or original_id.base_id in batch_base_ids):
                samples.append(sample)
            elif original and original.deployment == sample.deployment:
                self._repositories.declare_deployments_from_samples([sample])
        self._repositories.store_samples(samples)
        self._remove_auxiliary_images(samples)
        return samples

    def _is_part_of_export(self, image: Exposure, exported_sample: SampleRecord) -> bool:
        """Return whether the stored `image` came from the same export as `exported_sample`.

        An exported image can compute its original's id, and its message can overtake its sample's.
        """
        if parse_id_from_file_name(image.source):
            return True
        if (image.deployment, image.sample_id) != (exported_sample.deployment, exported_sample.sample_id):
            return False
        sample_key = compute_sample_key(exported_sample.deployment, exported_sample.sample_id)
        return not self._repositories.samples.find_stored_keys([sample_key])

    def _remove_auxiliary_images(self, samples: Sequence[SampleRecord]) -> None:
        """Remove a sample's collages and masks, which count as objects if they arrive before its table."""
        for sample in samples:
            auxiliary_images = get_auxiliary_images(sample)
            if auxiliary_images:
                self._repositories.predictions.remove_unsampled_files(
                    sample.deployment, auxiliary_images.source_prefixes, auxiliary_images.suffixes
                )

    def _store_aliases(
        self, inputs: Sequence[IdentifiedRecord], matches: _Matches, new_ids: set[str]
    ) -> None:
        """Record the other ids of each exposure, so that a later arrival under one of them is recognised."""
        aliases = []
        unsampled_ids = []
        for identified in inputs:
            record = identified.record
            match = matches.get(identified.image_id)
            is_new = identified.image_id in new_ids
            if not (is_new or (match and not match.is_alias_stored)):
                continue
            target_id = match.target.image_id if match else identified.image_id
            if match:
                aliases.append(Alias(identified.image_id, target_id, identified.content_hash, record.source))
            # The original may arrive after its export.
            original_id = get_original_id(identified)
            if original_id and original_id.base_id != target_id.base_id:
                aliases.append(Alias(original_id.with_deployment(record.deployment), target_id))
            has_unique_name = get_file_policy(identified.metadata.instrument).unique_name_pattern is not None
            if is_new and has_unique_name and not record.sample_id:
                unsampled_ids.append(identified.image_id)

        # The removal comes first, since a replay that finds the aliases stored skips it.
        self._repositories.remove_duplicate_rows(
            [input_id for input_id, match in matches.items() if not match.is_alias_stored]
        )
        self._repositories.aliases.store_aliases(aliases)
        self._repositories.aliases.mark_unsampled(unsampled_ids)

    def _update_descriptions(
        self, inputs: Sequence[IdentifiedRecord], matches: _Matches, new_ids: set[str]
    ) -> None:
        """Give stored images the sample, time and depth that a table or a package now states for them."""
        inputs_by_target_id: dict[str, IdentifiedRecord] = {}
        newly_numbered_ids = set()
        vacated_samples = set()
        for identified in inputs:
            match = matches.get(identified.image_id)
            if not _should_update_description(identified, match, new_ids):
                continue
            target = match.target if match else None
            inputs_by_target_id[target.image_id if target else identified.image_id] = identified
            if target and identified.record.object_number and target.evidence is not Evidence.OBJECT_NUMBER:
                newly_numbered_ids.add(target.image_id)
            if target and target.sample_id is not None and target.sample_id != identified.record.sample_id:
                vacated_samples.add((target.deployment, target.sample_id))

        if inputs_by_target_id:
            stored_ids = self._repositories.predictions.find_stored_keys(inputs_by_target_id.keys())
            updates = {
                image_id: _build_description_update(
                    image_id, inputs_by_target_id[image_id], is_newly_numbered=image_id in newly_numbered_ids
                )
                for image_id in stored_ids
            }
            if updates:
                self._repositories.update_predictions(updates)
        self._repositories.remove_empty_samples(vacated_samples)


def _should_update_description(
    identified: IdentifiedRecord, match: DuplicateMatch | None, new_ids: set[str]
) -> bool:
    """Return whether `identified` overrules the stored row of its own id, or of the image that it matches."""
    if match:
        if match.target.image_id in new_ids or not _is_duplicate_better_described(match):
            return False
    elif not identified.record.sample_id:
        return False
    # An export that is read back knows nothing that its original does not.
    target_id = match.target.image_id if match else identified.image_id
    original_id = get_original_id(identified)
    return not (original_id and original_id.base_id == target_id.base_id)


def _is_duplicate_better_described(match: DuplicateMatch) -> bool:
    """A table or a package overrules what is stored. A file's rewritten time does not."""
    if match.is_adoption:
        return True
    duplicate = match.duplicate
    is_from_table = duplicate.evidence in (Evidence.OBJECT_NUMBER, Evidence.RECORD_TIME)
    if not (is_from_table and duplicate.sample_id):
        return False
    is_in_other_sample = duplicate.sample_id != match.target.sample_id
    is_first_time = duplicate.clock_reading is not None and match.target.clock_reading is None
    return is_in_other_sample or is_first_time or duplicate.evidence is Evidence.RECORD_TIME


def _build_description_update(image_id: str, identified: IdentifiedRecord, *, is_newly_numbered: bool) -> Row:
    """Return the columns that the stored image `image_id` takes from `identified`.

    Args:
        is_newly_numbered: The image came without its table, and also takes its object id and diameter.
    """
    update = identified.build_description_columns() | {"image_id": image_id}
    del update["deployment"]
    if not is_newly_numbered:
        del update["source"]
    elif identified.record.diameter_px:
        update["diameter_px"] = identified.record.diameter_px
    return update


def _drop_duplicate_rows(rows: BatchRows, matches: _Matches, inputs: Sequence[IdentifiedRecord]) -> BatchRows:
    """Drop the rows of classified duplicates, but move the results for their boxes to their targets."""
    if not matches:
        return rows
    descriptions: dict[str, Row] = {
        identified.image_id: identified.build_description_columns() for identified in inputs
    }
    prediction_rows = []
    for row in rows.predictions.to_pylist():
        match = matches.get(row["image_id"])
        if not match:
            prediction_rows.append(row)
        elif row["boxes_id"]:
            target_id = match.target.image_id
            prediction_rows.append(row | descriptions.get(target_id, {}) | {"image_id": target_id})

    detection_rows = []
    for row in rows.detections.to_pylist():
        match = matches.get(row["image_id"])
        if match:
            target_id = match.target.image_id
            detection_id = target_id + row["detection_id"].removeprefix(row["image_id"])
            row |= {"image_id": target_id, "detection_id": detection_id}
        detection_rows.append(row)

    is_unmatched = [image_id not in matches for image_id in rows.images["image_id"].to_pylist()]
    return replace(
        rows,
        predictions=pa.Table.from_pylist(prediction_rows, rows.predictions.schema),
        detections=pa.Table.from_pylist(detection_rows, rows.detections.schema),
        images=rows.images.filter(pa.array(is_unmatched, pa.bool_())),
    )


def _add_rows_from_plan(rows: BatchRows, plan: BatchPlan, matches: _Matches) -> BatchRows:
    """Add the labels, screenings and rejects that need no model, which already stored images get too."""
    label_rows = []
    screening_rows = []
    for identified in assign_target_ids(plan.inputs, matches):
        for label in identified.record.labels:
            label_rows.append(build_label_row(identified.image_id, label, "file"))
        screening_rows += build_screening_rows(identified.image_id, identified.record)
    unmatched_rejects = pa.Table.from_pylist(plan.unmatched_reject_rows, REJECTS)
    return replace(
        rows,
        labels=pa.Table.from_pylist(label_rows, LABELS),
        screenings=pa.Table.from_pylist(screening_rows, SCREENINGS),
        rejects=pa.concat_tables([rows.rejects, unmatched_rejects]),
    )
