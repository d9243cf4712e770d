"""The tables `predictions`, with one row per image, and `detections`, with one row per animal box."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from taxastream.core.workspace import Workspace
from taxastream.domain.image_id import ImageId
from taxastream.domain.label_kinds import UNCLASSIFIED
from taxastream.storage.delta_tables import open_existing_table
from taxastream.storage.keyed_table import KeyedDeltaTable, Revision
from taxastream.storage.predicates import (
    build_equality_predicate,
    build_in_predicate,
    build_prefix_predicate,
    build_prefix_range_predicate,
    build_range_predicate,
    quote_literal,
)
from taxastream.storage.schemas import DETECTIONS, SCORES, Row, replace_column

BACKLOG_PREDICATE = f"model_version IS NULL AND route IN ('{UNCLASSIFIED}', 'detector')"
"""Selects the predictions that were stored with no model. It is valid in Delta and in DuckDB."""

# What changes in a frame's prediction when other boxes are classified.
_CLASSIFICATION_COLUMNS = {*DETECTIONS.names, "other_boxes"}


class _ScoredTable(KeyedDeltaTable):
    """A table with the `SCORES` columns, which a backfill can replace."""

    def replace_scores(self, results: pa.Table, model_version: str) -> int:
        """Copy the scores of `results` into the rows with the same key and `boxes_id`. Return how many.

        Args:
            results: Rows of `backfill` that `model_version` computed, sorted by this table's key.
        """
        result_keys = results[self._key_column]
        key_range = build_range_predicate(self._key_column, result_keys[0].as_py(), result_keys[-1].as_py())
        is_outdated = f"NOT {build_equality_predicate('model_version', model_version)}"

        return self.revise_in_chunks(f"{key_range} AND {is_outdated}", partial(self._copy_scores, results))

    def _copy_scores(self, results: pa.Table, stored_rows: pa.Table) -> Revision:
        """Give `stored_rows` the scores of `results`, and its `diameter_px` where they have none."""
        # A frame that has received other boxes since `results` was computed keeps its scores.
        result_indexes = pc.index_in(
            self._join_key_and_boxes_id(stored_rows), self._join_key_and_boxes_id(results)
        )
        changed_rows = stored_rows.filter(result_indexes.is_valid())
        matching_results = results.take(result_indexes.drop_null())
        for field in SCORES:
            scores = matching_results[field.name].cast(field.type)
            changed_rows = replace_column(changed_rows, field.name, scores)
        if "diameter_px" in results.column_names:
            diameters_px = pc.coalesce(changed_rows["diameter_px"], matching_results["diameter_px"])
            changed_rows = replace_column(changed_rows, "diameter_px", diameters_px)
        return Revision(changed_rows)

    def _join_key_and_boxes_id(self, rows: pa.Table) -> pa.Array:
        boxes_ids = rows["boxes_id"].fill_null("")
        return pc.binary_join_element_wise(rows[self._key_column], boxes_ids, " ").combine_chunks()


class PredictionRepository(_ScoredTable):
    """New rows are added only by `BatchWriter`."""

    table_name = "predictions"

    def read_by_deployment(self, deployment_name: str, columns: Sequence[str]) -> pa.Table:
        return self.read_rows(build_equality_predicate("deployment", deployment_name), columns)

    def read_boxes_ids(self, image_ids: Collection[str]) -> dict[str, str | None]:
        """Return, for each stored image, the id of the set of detector boxes by which it was classified."""
        rows = self.read_by_keys(image_ids, ["image_id", "boxes_id"])
        return dict(zip(rows["image_id"].to_pylist(), rows["boxes_id"].to_pylist(), strict=True))

    def has_arrivals_before(self, deployment_name: str, time: datetime) -> bool:
        """Return whether an image of the deployment arrived before `time`. The table is not refreshed."""
        predicate = (
            f"{build_equality_predicate('deployment', deployment_name)} "
            f"AND arrived_at < {quote_literal(time.isoformat())}"
        )
        return any(batch.num_rows for batch in self.delta.scan(columns=["image_id"], predicate=predicate))

    def flag_copies(self, new_rows: pa.Table) -> pa.Table:
        """Return `new_rows` with `is_copy` set where another deployment has the same image.

        The table is not refreshed, which would hide another writer from the pending commit.
        """
        image_ids = new_rows["image_id"].to_pylist()
        copy_ids = set(self.key_index.find_ids_under_any_deployment(image_ids))
        first_ids: dict[str, str] = {}
        is_copy = []
        for image_id in image_ids:
            first_id = first_ids.setdefault(ImageId(image_id).base_id, image_id)
            is_copy.append(image_id != first_id or image_id in copy_ids)
        return replace_column(new_rows, "is_copy", pa.array(is_copy, pa.bool_()))

    def find_other_deployments(self, image_ids: Collection[str]) -> dict[str, str]:
        """For each image that is stored under another deployment hash, return that row's deployment."""
        self.refresh()
        candidate_ids = self.key_index.find_ids_under_any_deployment(image_ids)
        ids_by_base_id = {ImageId(image_id).base_id: image_id for image_id in candidate_ids}
        if not ids_by_base_id:
            return {}
        rows = self.read_rows(build_prefix_predicate("image_id", ids_by_base_id), ["image_id", "deployment"])
        other_deployments = {}
        for row in rows.to_pylist():
            image_id = ids_by_base_id[ImageId(row["image_id"]).base_id]
            if image_id != row["image_id"]:
                other_deployments[image_id] = row["deployment"]
        return other_deployments

    def read_backlog_rows(self, image_ids: Collection[str], columns: Sequence[str]) -> pa.Table:
        """Return the rows of those `image_ids` that are still in the backlog."""
        return self.read_rows(f"{self._build_key_predicate(image_ids)} AND {BACKLOG_PREDICATE}", columns)

    def fill_backlog_scores(self, results: pa.Table) -> None:
        """Copy the predictions `results` into the rows that are still in the backlog."""
        is_result = self._build_key_predicate(results["image_id"].to_pylist())
        self.revise_rows(f"{is_result} AND {BACKLOG_PREDICATE}", partial(self._copy_scores, results))

    def fill_version_of_empty_frames(self, image_ids: Collection[str], model_version: str) -> None:
        """Set `model_version` on those of `image_ids` that have no animal box and are in the backlog."""
        predicate = f"{self._build_key_predicate(image_ids)} AND route = 'detector' AND {BACKLOG_PREDICATE}"
        self.set_column_value(predicate, "model_version", model_version)

    def replace_classifications(self, new_rows: Mapping[str, Row]) -> set[str]:
        """Copy the scores and boxes of `new_rows`, by image id, into stored rows. Other columns stay.

        Return the ids that had no model version. Those rows also get a missing `diameter_px`.
        """
        backlog_ids = set()

        def copy_classification_columns(stored_rows: pa.Table) -> Revision:
            changed_rows = []
            for stored_row in stored_rows.to_pylist():
                new_row = new_rows[stored_row["image_id"]]
                new_values = {name: new_row[name] for name in _CLASSIFICATION_COLUMNS & new_row.keys()}
                if stored_row["model_version"] is None:
                    backlog_ids.add(stored_row["image_id"])
                    new_values["diameter_px"] = stored_row["diameter_px"] or new_row["diameter_px"]
                changed_rows.append(stored_row | new_values)
            return Revision(pa.Table.from_pylist(changed_rows, stored_rows.schema))

        self.revise_by_keys(new_rows, copy_classification_columns)
        return backlog_ids

    def replace_version_of_empty_frames(self, old_versions: Collection[str], new_version: str) -> None:
        """Set `model_version` on the frames with no animal box, on which no model was run."""
        if old_versions:
            predicate = f"route = 'detector' AND {build_in_predicate('model_version', old_versions)}"
            self.set_column_value(predicate, "model_version", new_version)

    def fill_missing_samples(self, sample_ids: Mapping[tuple[str, str], str]) -> None:
        """Set `sample_id` where it is null. `sample_ids` is keyed by (image id, deployment name)."""
        if not sample_ids:
            return

        def set_sample_ids(stored_rows: pa.Table) -> Revision:
            changed_rows = []
            for row in stored_rows.to_pylist():
                sample_id = sample_ids.get((row["image_id"], row["deployment"]))
                if sample_id is not None:
                    changed_rows.append(row | {"sample_id": sample_id})
            return Revision(pa.Table.from_pylist(changed_rows, stored_rows.schema))

        image_ids = {image_id for image_id, _ in sample_ids}
        self.revise_rows(f"{self._build_key_predicate(image_ids)} AND sample_id IS NULL", set_sample_ids)

    def remove_unsampled_files(
        self, deployment_name: str, source_prefixes: Collection[str], source_suffixes: Collection[str]
    ) -> None:
        """Remove the rows with no sample whose `source` has one of the prefixes and lower-case suffixes."""
        prefix_tests = [f"starts_with(source, {quote_literal(prefix)})" for prefix in source_prefixes]
        suffix_tests = [f"ends_with(lower(source), {quote_literal(suffix)})" for suffix in source_suffixes]
        self.remove_rows(
            f"{build_equality_predicate('deployment', deployment_name)} AND sample_id IS NULL "
            f"AND ({' OR '.join(prefix_tests)}) AND ({' OR '.join(suffix_tests)})"
        )


class DetectionRepository(_ScoredTable):
    table_name = "detections"

    def read_boxes(self, image_ids: Collection[str]) -> pa.Table:
        """Return the keys and the geometry of the boxes of `image_ids`, which must not be empty."""
        # A key starts with the image id, and only the key has file statistics.
        key_range = build_prefix_range_predicate(self._key_column, min(image_ids), max(image_ids))
        columns = [name for name in DETECTIONS.names if name not in SCORES.names]
        return self.read_rows(f"{key_range} AND {build_in_predicate('image_id', image_ids)}", columns)

    def store_detections(self, rows: pa.Table) -> None:
        """Append `rows`. A box that an interrupted batch has stored with no model gets their scores."""
        if len(self.append_table(rows)) == len(rows):
            return
        results = rows.filter(pc.field("model_version").is_valid())
        if results:
            is_result = self._build_key_predicate(results[self._key_column].to_pylist())
            self.revise_rows(f"{is_result} AND model_version IS NULL", partial(self._copy_scores, results))

    def overwrite_scores(self, results: pa.Table) -> None:
        """Copy the scores of the detections `results` into the stored rows with the same keys."""
        self.revise_by_keys(results[self._key_column].to_pylist(), partial(self._copy_scores, results))

    def remove_outdated_boxes(self, current_boxes_ids: Mapping[str, str]) -> None:
        """Remove each image's rows whose `boxes_id` differs from its entry in `current_boxes_ids`."""
        current_pairs = ", ".join(
            quote_literal(image_id + boxes_id) for image_id, boxes_id in current_boxes_ids.items()
        )
        is_affected = build_in_predicate("image_id", current_boxes_ids)
        self.remove_rows(f"{is_affected} AND image_id || boxes_id NOT IN ({current_pairs})")


def read_predictions(
    workspace: Workspace, image_id_batches: Iterable[Collection[str]], columns: Sequence[str]
) -> dict[str, Row]:
    """Return `columns`, which must include `image_id`, by image id. Each batch is one scan.

    Delta's reader skips to the pages that hold these rows, where DuckDB's decodes all before them.
    """
    non_empty_batches = [image_ids for image_ids in image_id_batches if image_ids]
    if not non_empty_batches:
        return {}
    table = open_existing_table(workspace.tables, "predictions")
    rows_by_id: dict[str, Row] = {}
    for image_ids in non_empty_batches:
        predicate = build_in_predicate("image_id", image_ids)
        rows = pa.table(table.scan(columns=list(columns), predicate=predicate))
        rows_by_id |= {row["image_id"]: row for row in rows.to_pylist()}
    return rows_by_id
