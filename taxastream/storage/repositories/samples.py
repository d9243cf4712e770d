"""The table `samples`, and the rules for merging two descriptions of one sample."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict
from datetime import datetime, timedelta

import pyarrow as pa

from taxastream.domain.clock_correction import apply_clock_corrections
from taxastream.domain.deployment import Deployment, Deployments
from taxastream.domain.plausibility import (
    POSITION,
    clear_implausible_values,
    find_time_problem,
    format_warning,
    get_warning_subject,
)
from taxastream.domain.records import CAMERA, UNFINISHED_FLAGS, SampleRecord, build_clock_columns
from taxastream.storage.keyed_table import KeyedDeltaTable, Revision
from taxastream.storage.predicates import build_equality_predicate, build_in_predicate
from taxastream.storage.schemas import SAMPLES, Row, replace_column

_POSITION_FIELDS = ("location", "latitude", "longitude", "coordinate_uncertainty_m")
# A larger change of the start time suggests another sample with the same id.
_MAX_TIME_CORRECTION = timedelta(days=1)


class SampleRepository(KeyedDeltaTable):
    table_name = "samples"

    def read_by_name(self, names: Collection[str], deployment_name: str | None) -> list[Row]:
        """Return the rows whose `sample_id` or `haul` is one of `names`, optionally of one deployment."""
        return self.read_rows(_build_name_predicate(names, deployment_name)).to_pylist()

    def read_instruments_by_deployment(self) -> dict[str, set[str]]:
        columns = ["deployment", "instrument"]
        distinct_pairs = self.read_rows(columns=columns).group_by(columns).aggregate([])
        instruments: dict[str, set[str]] = {}
        for row in distinct_pairs.to_pylist():
            instruments.setdefault(row["deployment"], set()).add(row["instrument"])
        return instruments

    def upsert_samples(self, samples: Iterable[SampleRecord], deployments: Deployments) -> None:
        """Store `samples`, reconciled with their stored rows, on the clocks of `deployments`."""
        rows = apply_clock_corrections(build_sample_rows(samples), "started_at", deployments)
        self.upsert_table(rows, reconcile_sample_rows)

    def apply_manual_edit(
        self,
        names: Collection[str],
        deployment_name: str | None,
        values: Row,
        load_deployments: Callable[[], Deployments],
    ) -> int:
        """Set `values` in the rows that `read_by_name` returns, and list their columns in `edited`."""

        def set_edited_values(stored_rows: pa.Table) -> Revision:
            edited_rows = []
            for row in stored_rows.to_pylist():
                edited_columns = sorted({*row["edited"], *values})
                edited_rows.append(_clear_resolved_problems(row | values | {"edited": edited_columns}))
            changed_rows = pa.Table.from_pylist(edited_rows, stored_rows.schema)
            return Revision(apply_clock_corrections(changed_rows, "started_at", load_deployments()))

        return self.revise_rows(_build_name_predicate(names, deployment_name), set_edited_values)

    def copy_to_deployment(self, source_name: str, target_name: str) -> None:
        """Copy the samples of one deployment to another, except those whose id the target already has."""
        rows = self.read_rows(build_equality_predicate("deployment", source_name))
        keys = [compute_sample_key(target_name, sample_id) for sample_id in rows["sample_id"].to_pylist()]
        rows = replace_column(rows, "deployment", target_name)
        self.append_table(replace_column(rows, "sample_key", pa.array(keys, pa.string())))


def compute_sample_key(deployment_name: str, sample_id: str) -> str:
    return hashlib.sha256(json.dumps([deployment_name, sample_id]).encode()).hexdigest()[:32]


def build_sample_rows(samples: Iterable[SampleRecord]) -> pa.Table:
    """Return one row per distinct sample. Every input route gets its plausibility check here."""
    rows_by_key: dict[str, Row] = {}
    for sample in samples:
        row = _build_sample_row(sample)
        key = row["sample_key"]
        if key in rows_by_key:
            row = reconcile_sample_rows(rows_by_key[key], row)
        rows_by_key[key] = row
    return pa.Table.from_pylist(list(rows_by_key.values()), SAMPLES)


def reconcile_sample_rows(stored_row: Row, new_row: Row) -> Row:
    """Merge two rows of one sample. A partial copy never replaces a complete one, nor a manual edit."""
    was_finished = stored_row["flag"] not in UNFINISHED_FLAGS
    if was_finished and new_row["flag"] in UNFINISHED_FLAGS:
        return stored_row
    merged_row = dict(new_row)
    had_more_images = (stored_row["expected_images"] or 0) > (new_row["expected_images"] or 0)
    if new_row["is_subset"] and had_more_images and was_finished and not stored_row["is_subset"]:
        # A filtered export of a sample that is stored whole, as when only validated objects are exported.
        merged_row["expected_images"] = stored_row["expected_images"]
        merged_row["is_subset"] = False
        merged_row["warnings"] = _remove_warnings_about(new_row["warnings"], {"is_subset"})
    for column_name in ("source", "excluded", "edited", *stored_row["edited"]):
        merged_row[column_name] = stored_row[column_name]
    is_redescribed = was_finished and _may_be_different_samples(stored_row, new_row)
    merged_row["redescribed"] = bool(stored_row["redescribed"] or is_redescribed)
    return _clear_resolved_problems(merged_row)


def infer_deployment(sample: SampleRecord, declared_deployment: Deployment) -> Deployment | None:
    """Complete a deployment that has no dates from a camera's sample. Declared values take precedence.

    Return None if the sample does not describe a valid deployment, or if dates are already declared.
    """
    started_at = sample.started_at
    ended_at = sample.ended_at
    if sample.instrument != CAMERA or declared_deployment.start or not (started_at and ended_at):
        return None
    if find_time_problem(started_at, ended_at):
        return None
    plausible_values = clear_implausible_values(asdict(sample))
    inferred_fields = {name: plausible_values[name] for name in _POSITION_FIELDS}
    inferred_fields["kind"] = CAMERA
    if declared_deployment.has_utc_offset:
        inferred_fields["utc_offset"] = declared_deployment.utc_offset
    else:
        inferred_fields["utc_offset"] = _format_utc_offset(started_at)
        if started_at.tzinfo:
            # A package in UTC does not say that UTC is the local time.
            inferred_fields["has_utc_offset"] = None
    declared_fields = declared_deployment.model_dump(exclude_defaults=True)
    try:
        undated_deployment = Deployment.model_validate(inferred_fields | declared_fields)
        date_fields = {
            "start": undated_deployment.convert_to_local(started_at),
            "end": undated_deployment.convert_to_local(ended_at),
            "dates_have_zone": bool(started_at.tzinfo),
        }
        return Deployment.model_validate(undated_deployment.model_dump() | date_fields)
    except ValueError:
        return None


def _build_sample_row(sample: SampleRecord) -> Row:
    row = clear_implausible_values(asdict(sample))
    row |= build_clock_columns(sample.started_at)
    row |= {
        "sample_key": compute_sample_key(sample.deployment, sample.sample_id),
        "haul": sample.haul or sample.sample_id,
        "excluded": None,
        "redescribed": False,
        "edited": [],
    }
    if sample.instrument == CAMERA:
        time_problem = find_time_problem(sample.started_at, sample.ended_at)
        if time_problem:
            row["warnings"].append(format_warning("started_at", f"{time_problem}, so no dates were declared"))
    return row


def _build_name_predicate(names: Collection[str], deployment_name: str | None) -> str:
    predicate = f"({build_in_predicate('sample_id', names)} OR {build_in_predicate('haul', names)})"
    if deployment_name:
        predicate += f" AND {build_equality_predicate('deployment', deployment_name)}"
    return predicate


def _clear_resolved_problems(row: Row) -> Row:
    """Return `row` without the warnings and the flag about values that were edited manually."""
    edited_subjects = set(row["edited"])
    if {"latitude", "longitude"} <= edited_subjects:
        edited_subjects.add(POSITION)
    resolved_row = dict(row)
    if row["warnings"]:
        resolved_row["warnings"] = _remove_warnings_about(row["warnings"], edited_subjects)
    is_volume_corrected = "volume_ml" in edited_subjects and "flag" not in edited_subjects
    if row["flag"] == "implausible volume" and is_volume_corrected:
        resolved_row["flag"] = None
    return resolved_row


def _remove_warnings_about(warnings: list[str], subjects: set[str]) -> list[str]:
    return [warning for warning in warnings if get_warning_subject(warning) not in subjects]


def _may_be_different_samples(stored_row: Row, new_row: Row) -> bool:
    """Return whether time or volume changed. Only the number of stored images can tell a correction."""
    stored_time = stored_row["clock_time"]
    new_time = new_row["clock_time"]
    if stored_time and new_time and abs(stored_time - new_time) > _MAX_TIME_CORRECTION:
        return True
    # Table format 1 has no `warnings`. Its readers may have taken another volume from the same files.
    is_same_input = stored_time == new_time and stored_row["expected_images"] == new_row["expected_images"]
    if stored_row["warnings"] is None and is_same_input:
        return False
    return "volume_ml" not in stored_row["edited"] and stored_row["volume_ml"] != new_row["volume_ml"]


def _format_utc_offset(time: datetime) -> str:
    """Return the offset as `+HH:MM`, which is `+00:00` for a naive time."""
    digits = f"{time:%z}" or "+0000"
    return f"{digits[:3]}:{digits[3:5]}"
