"""The tables of annotations: `labels`, `screenings`, `audits` and `taxa`."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC
from typing import Protocol

import pyarrow as pa
from deltalake.exceptions import CommitFailedError

from taxastream.core.workspace import Workspace
from taxastream.domain.records import InputRecord, PersonLabel
from taxastream.storage.delta_tables import WRITER_PROPERTIES, open_table
from taxastream.storage.keyed_table import KeyedDeltaTable
from taxastream.storage.predicates import build_equality_predicate, build_in_predicate, quote_literal
from taxastream.storage.schemas import LABELS, TAXA, Row


class LabelPlan(Protocol):
    """Label rows that were computed from the stored labels."""

    @property
    def rows(self) -> list[Row]: ...


class LabelRepository(KeyedDeltaTable):
    """The history of people's labels. The view `current_labels` selects those that apply."""

    table_name = "labels"

    def append_planned_rows[Plan: LabelPlan](self, build_plan: Callable[[], Plan]) -> Plan:
        """Commit and return a plan that was built from the table version that the commit directly follows.

        `build_plan` is called again whenever another writer commits first.
        """
        planned_version = self.refresh()
        plan = build_plan()

        def replan_if_stale(_new_rows: pa.Table) -> pa.Table:
            nonlocal plan, planned_version
            if self.loaded_version != planned_version:
                planned_version = self.loaded_version
                plan = build_plan()
            return pa.Table.from_pylist(plan.rows, LABELS)

        if plan.rows:
            self.append_table(pa.Table.from_pylist(plan.rows, LABELS), finalize_rows=replan_if_stale)
        return plan

    def copy_to_images(self, target_ids: Mapping[str, str]) -> None:
        """Copy each image's labels to its entry in `target_ids`."""
        copied_rows = []
        for row in self.read_rows(build_in_predicate("image_id", target_ids)).to_pylist():
            target_id = target_ids[row["image_id"]]
            new_values = {
                "label_id": row["label_id"].replace(row["image_id"], target_id),
                "image_id": target_id,
                "labelled_at": row["labelled_at"] or row["stored_at"],
                # The target was not drawn, so the copy answers no audit.
                "draw": None,
                "inclusion_probability": None,
            }
            copied_rows.append(row | new_values)
        self.append_rows(copied_rows)


class ScreeningRepository(KeyedDeltaTable):
    """The append-only evidence on whether an image may be published."""

    table_name = "screenings"

    def copy_to_images(self, target_ids: Mapping[str, str]) -> None:
        """Copy each image's screenings, except clearances, to its entry in `target_ids`.

        With a new `stored_at`, a clearance would override evidence that its reviewer never saw.
        """
        copied_rows = []
        for row in self.read_rows(build_in_predicate("image_id", target_ids)).to_pylist():
            if row["result"] == "cleared":
                continue
            target_id = target_ids[row["image_id"]]
            key_suffix = row["screening_id"].removeprefix(row["image_id"])
            copied_rows.append(row | {"screening_id": target_id + key_suffix, "image_id": target_id})
        self.append_rows(copied_rows)


class AuditRepository(KeyedDeltaTable):
    """One row per image that an audit has drawn."""

    table_name = "audits"

    def rename_deployment(self, old_name: str, new_name: str) -> None:
        """Update in place. A revision would change `stored_at`, which the estimator uses as the draw time."""
        predicate = build_equality_predicate("deployment", old_name)
        updates = {"deployment": quote_literal(new_name)}
        while self.read_rows(predicate, ["audit_id"]):
            with suppress(CommitFailedError):
                self.delta.update(updates, predicate=predicate, writer_properties=WRITER_PROPERTIES)
                self._directory.record_commit(self.delta.version())


class TaxonRepository(KeyedDeltaTable):
    table_name = "taxa"

    def merge_rows(self, rows: Sequence[Row]) -> None:
        """Add or update taxa by `label_key`. A column that a row lacks keeps its stored value."""
        rows_by_key = {row["label_key"]: row for row in rows}

        def overlay_new_values(stored_row: Row, _null_padded_row: Row) -> Row:
            return stored_row | rows_by_key[stored_row["label_key"]]

        self.upsert_table(pa.Table.from_pylist(rows, TAXA), overlay_new_values)


def read_audited_content_hashes(workspace: Workspace) -> set[str]:
    """Return the content hashes of all drawn images. A model that trained on them would bias its audit."""
    table = open_table(workspace.tables, "audits")
    if table is None:
        return set()
    return set(pa.table(table.scan(columns=["content_hash"]))["content_hash"].to_pylist())


def build_label_row(image_id: str, label: PersonLabel, origin: str) -> Row:
    """Return a row of `labels`. Equal labels get equal keys, so sending one again adds no row."""
    labelled_at = label.labelled_at
    if labelled_at is not None:
        labelled_at = labelled_at.replace(tzinfo=labelled_at.tzinfo or UTC).astimezone(UTC)
    return {
        "label_id": _compute_annotation_key(image_id, [label.label, label.author, str(labelled_at)]),
        "image_id": image_id,
        "label": label.label or None,
        "hierarchy": label.hierarchy,
        "labelled_by": label.author,
        "labelled_at": labelled_at,
        "origin": origin,
        "individual_count": label.individual_count,
        "is_inferred": label.is_inferred,
    }


def build_screening_rows(image_id: str, record: InputRecord) -> list[Row]:
    """Return a row per screening and per person or vehicle box, and `checked` if a detector has run.

    Equal findings get equal keys, so a replayed record adds no row.
    """
    rows = [
        _build_screening_row(image_id, screening.result, screening.origin, screening.score)
        for screening in record.screenings
    ]
    if record.boxes is None:
        return rows
    for box in record.boxes:
        if box.kind != "animal":
            rows.append(_build_screening_row(image_id, box.kind, "detector", box.score))
    if record.has_person_category:
        rows.append(_build_screening_row(image_id, "checked", "detector", None))
    return rows


def _build_screening_row(image_id: str, result: str, origin: str, score: float | None) -> Row:
    score_text = None if score is None else f"{score:.5f}"
    return {
        "screening_id": _compute_annotation_key(image_id, [result, origin, score_text]),
        "image_id": image_id,
        "result": result,
        "origin": origin,
        "score": score,
    }


def _compute_annotation_key(image_id: str, identifying_values: list[str | None]) -> str:
    digest = hashlib.sha256(json.dumps(identifying_values).encode()).hexdigest()
    return f"{image_id}-{digest[:16]}"
