"""The Arrow schema of each table, whose first column is its key. docs/tables.md describes the columns."""

from typing import Any

import pyarrow as pa

from taxastream_taxonomy.lineages import RANKS

Row = dict[str, Any]
"""One table row, by column name."""

TABLE_FORMAT = 2
FORMAT_PROPERTY = "taxastream.format"
TIMESTAMP = pa.timestamp("us", tz="UTC")


def _build_fields(data_type: pa.DataType, *column_names: str) -> list[pa.Field]:
    return [pa.field(column_name, data_type) for column_name in column_names]


_STRING = pa.string()
_FLOAT = pa.float64()
_INTEGER = pa.int64()
_BOOLEAN = pa.bool_()
_STRING_LIST = pa.list_(_STRING)

_IMAGE_ID = pa.field("image_id", _STRING, nullable=False)
_STORED_AT = pa.field("stored_at", TIMESTAMP)
_CLOCK_FIELDS = [("clock_time", TIMESTAMP), ("clock_has_zone", _BOOLEAN)]
_BOX_FIELDS = _build_fields(_FLOAT, "score", "x", "y", "width", "height")
_SPAN_FIELDS = _build_fields(_STRING, "start", "end")

SCORES = pa.schema(
    [
        *_build_fields(_STRING, "model_version", "label"),
        *_build_fields(_FLOAT, "confidence", "agreement", "vote_share", "divergence", "novelty"),
        ("members_run", pa.int32()),
        ("member_labels", _STRING_LIST),
        *_build_fields(_STRING, "route", "quorum_label"),
        ("quorum_agreement", _FLOAT),
        *_build_fields(_STRING, "taxon", "taxon_rank"),
        ("top_labels", _STRING_LIST),
        ("top_probabilities", pa.list_(_FLOAT)),
        ("classified_at", TIMESTAMP),
    ]
)
"""The columns that a model fills, shared by `predictions`, `detections` and `backfill`."""

PREDICTIONS = pa.schema(
    [
        _IMAGE_ID,
        *_build_fields(_STRING, "deployment", "instrument_time"),
        ("captured_at", TIMESTAMP),
        *_build_fields(_STRING, "sample_id", "source"),
        *SCORES,
        ("instrument", _STRING),
        *_build_fields(_FLOAT, "depth_m", "diameter_px"),
        ("boxes_id", _STRING),
        ("other_boxes", pa.list_(pa.struct([("kind", _STRING), *_BOX_FIELDS]))),
        ("is_copy", _BOOLEAN),
        ("arrived_at", TIMESTAMP),
        *_CLOCK_FIELDS,
        _STORED_AT,
    ]
)
IMAGES = pa.schema(
    [
        _IMAGE_ID,
        *_build_fields(pa.int32(), "width", "height"),
        ("reduced", _BOOLEAN),
        ("content_hash", _STRING),
        _STORED_AT,
        ("bytes", pa.binary()),
    ]
)
REJECTS = pa.schema(
    [
        pa.field("reject_id", _STRING, nullable=False),
        _IMAGE_ID,
        *_build_fields(_STRING, "deployment", "source", "reason", "sample_id", "meta"),
        ("rejected_at", TIMESTAMP),
        ("bytes", pa.binary()),
    ]
)
DETECTIONS = pa.schema(
    [("detection_id", _STRING), _IMAGE_ID, ("boxes_id", _STRING), *_BOX_FIELDS, *SCORES, _STORED_AT]
)
SAMPLES = pa.schema(
    [
        *_build_fields(_STRING, "sample_key", "sample_id", "deployment", "instrument", "source"),
        *_build_fields(TIMESTAMP, "started_at", "ended_at"),
        ("expected_images", _INTEGER),
        *_build_fields(_STRING, "flag", "excluded"),
        *_build_fields(_FLOAT, "volume_ml", "imaged_share"),
        *_build_fields(_STRING, "volume_method", "haul", "fraction", "location"),
        *_build_fields(_FLOAT, "latitude", "longitude", "depth_min_m", "depth_max_m", "pixel_um"),
        ("redescribed", _BOOLEAN),
        ("edited", _STRING_LIST),
        *_CLOCK_FIELDS,
        _STORED_AT,
        ("coordinate_uncertainty_m", _FLOAT),
        *_build_fields(_BOOLEAN, "is_subset", "is_analysis_time"),
        ("warnings", _STRING_LIST),
    ]
)
LABELS = pa.schema(
    [
        ("label_id", _STRING),
        _IMAGE_ID,
        *_build_fields(_STRING, "label", "hierarchy", "labelled_by"),
        ("labelled_at", TIMESTAMP),
        *_build_fields(_STRING, "origin", "draw"),
        ("inclusion_probability", _FLOAT),
        _STORED_AT,
        ("individual_count", _INTEGER),
        ("is_inferred", _BOOLEAN),
    ]
)
AUDITS = pa.schema(
    [
        ("audit_id", _STRING),
        _IMAGE_ID,
        *_build_fields(_STRING, "draw", "deployment", "period", "predicted", "content_hash"),
        *_build_fields(_STRING, "since", "until"),
        ("position", _INTEGER),
        ("inclusion_probability", _FLOAT),
        _STORED_AT,
    ]
)
DEPLOYMENTS = pa.schema(
    [
        *_build_fields(_STRING, "name", "kind", "model", "location"),
        *_build_fields(_FLOAT, "latitude", "longitude", "depth_m"),
        ("utc_offset", _STRING),
        *_SPAN_FIELDS,
        *_build_fields(_BOOLEAN, "dates_have_zone", "live"),
        ("outages", pa.list_(pa.struct(_SPAN_FIELDS))),
        ("active_hours", _STRING),
        *_build_fields(_FLOAT, "duty_cycle", "ml_per_frame", "frames_per_s", "pixel_um"),
        ("excluded", _BOOLEAN),
        ("clock_fixes", pa.list_(pa.struct([("shift_s", _FLOAT), *_SPAN_FIELDS]))),
        ("former_names", _STRING_LIST),
        _STORED_AT,
        ("has_utc_offset", _BOOLEAN),
        ("coordinate_uncertainty_m", _FLOAT),
    ]
)
TAXA = pa.schema(
    [
        *_build_fields(_STRING, "label_key", "label", *RANKS, "scientific_name", "scientific_name_id"),
        *_build_fields(_BOOLEAN, "living", "sensitive"),
        *_build_fields(_FLOAT, "cells_per_image", "biovolume_um3"),
        _STORED_AT,
        ("kind", _STRING),
    ]
)
SCREENINGS = pa.schema(
    [
        ("screening_id", _STRING),
        _IMAGE_ID,
        *_build_fields(_STRING, "result", "origin"),
        ("score", _FLOAT),
        ("screened_by", _STRING),
        _STORED_AT,
    ]
)
IMAGE_ALIASES = pa.schema(
    [("alias_id", _STRING), _IMAGE_ID, *_build_fields(_STRING, "content_hash", "source"), _STORED_AT]
)
ALERTS = pa.schema(
    [
        *_build_fields(_STRING, "alert_id", "deployment", "kind", "taxon", "message"),
        *_build_fields(TIMESTAMP, "raised_at", "cleared_at"),
        ("evidence", _STRING_LIST),
        ("all_clear", _STRING),
        ("observed_at", TIMESTAMP),
        *_build_fields(_FLOAT, "value", "threshold"),
        ("unit", _STRING),
        ("unsent", _STRING_LIST),
        ("attempts", pa.int32()),
        ("retry_at", TIMESTAMP),
        ("delivery_error", _STRING),
        _STORED_AT,
    ]
)
BACKFILL = pa.schema(
    [("backfill_id", _STRING), _IMAGE_ID, *_build_fields(_STRING, "boxes_id", "detection_id"), *SCORES]
)
_CLASS_RESULT = pa.struct(
    [("label", _STRING), *_build_fields(_INTEGER, "images", "champion_right", "challenger_right")]
)
DECISIONS = pa.schema(
    [
        *_build_fields(_STRING, "decision_id", "line", "cause", "champion", "challenger"),
        ("passed", _BOOLEAN),
        ("reason", _STRING),
        *_build_fields(_INTEGER, "new_labels", "test_images", "only_champion_right", "only_challenger_right"),
        *_build_fields(_FLOAT, "champion_accuracy", "challenger_accuracy", "p_value"),
        ("classes", pa.list_(_CLASS_RESULT)),
        ("started_at", TIMESTAMP),
        _STORED_AT,
    ]
)
TAXON_CHANGES = pa.schema(
    [
        *_build_fields(_STRING, "change_id", "action"),
        ("old_labels", _STRING_LIST),
        ("new_label", _STRING),
        ("old_spellings", _STRING_LIST),
        ("undone_change_id", _STRING),
        _STORED_AT,
    ]
)
EMBEDDERS = pa.schema(
    [
        *_build_fields(_STRING, "embedder_id", "model_name", "model_version", "definition"),
        _STORED_AT,
        ("projection", pa.binary()),
    ]
)
EMBEDDINGS = pa.schema(
    [
        ("embedding_id", _STRING),
        _IMAGE_ID,
        *_build_fields(_STRING, "boxes_id", "detection_id", "embedder_id"),
        ("score", _FLOAT),
        _STORED_AT,
        ("vector", pa.binary()),
    ]
)

CORE_SCHEMAS = {
    "predictions": PREDICTIONS,
    "images": IMAGES,
    "rejects": REJECTS,
    "detections": DETECTIONS,
    "samples": SAMPLES,
    "labels": LABELS,
    "audits": AUDITS,
    "deployments": DEPLOYMENTS,
    "taxa": TAXA,
    "screenings": SCREENINGS,
    "image_aliases": IMAGE_ALIASES,
}
"""The tables that are created together. `predictions` is written last, so readers open it first."""

LAZY_SCHEMAS = {
    "alerts": ALERTS,
    "backfill": BACKFILL,
    "decisions": DECISIONS,
    "taxon_changes": TAXON_CHANGES,
    "embedders": EMBEDDERS,
    "embeddings": EMBEDDINGS,
}
"""The tables that are created when they get their first row."""

DERIVED_TABLE_NAMES = frozenset({"backfill", "embedders", "embeddings"})
"""A command computes their rows again, so they keep no record of removals."""

PAST_TABLE_NAMES = {
    table_name: f"past_{table_name}"
    for table_name in ("predictions", "detections", "samples", "deployments", "taxa")
}
"""Where a row is copied before it is changed or removed, since a vacuum ends Delta's own time travel."""

_PAST_SCHEMAS = {
    past_table_name: CORE_SCHEMAS[table_name].append(pa.field("replaced_at", TIMESTAMP))
    for table_name, past_table_name in PAST_TABLE_NAMES.items()
}
SCHEMAS = CORE_SCHEMAS | LAZY_SCHEMAS | _PAST_SCHEMAS

TABLES_WITH_ADDED_COLUMNS = frozenset(
    {"samples", "labels", "deployments", "taxa", "past_samples", "past_deployments", "past_taxa"}
)
"""Format 2 added nullable columns to these tables, so their Parquet files may differ in schema."""


def get_key_column(table_name: str) -> str:
    return SCHEMAS[table_name].names[0]


def conform_to_schema(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast `rows` to `schema`, with nulls for the columns that a table of an earlier format lacks."""
    columns = [
        rows[field.name] if field.name in rows.column_names else pa.nulls(len(rows), field.type)
        for field in schema
    ]
    return pa.table(columns, schema.names).cast(schema)


def replace_column(rows: pa.Table, column_name: str, value_or_array: object) -> pa.Table:
    """Return `rows` with one column set to an Arrow array, or to one Python value in every row."""
    field = rows.schema.field(column_name)
    if isinstance(value_or_array, pa.Array | pa.ChunkedArray):
        column = value_or_array
    else:
        column = pa.repeat(pa.scalar(value_or_array, field.type), len(rows))
    return rows.set_column(rows.schema.get_field_index(column_name), field, column)
