"""Opens analysis sessions, and connects the files in `sql/` to the Python that supplies their inputs."""

from collections.abc import Generator
from contextlib import contextmanager
from datetime import datetime
from decimal import Decimal
from pathlib import Path

from taxastream.analytics import (
    corrections,
    events,
    figures,
    label_taxa,
    local_time,
    model_domain,
    sample_checks,
    sites,
)
from taxastream.analytics.allocation import CONFIDENCE_THRESHOLDS
from taxastream.analytics.selection import Selection
from taxastream.analytics.session import UNCLASSIFIED_LABEL, AnalysisSession
from taxastream.analytics.sql_session import SqlCatalog
from taxastream.core.clock import SYSTEM_CLOCK, Clock
from taxastream.core.workspace import Workspace
from taxastream.domain.instruments import INSTRUMENT_TRAITS
from taxastream.domain.plausibility import MAX_REJECTED_SHARE
from taxastream.domain.records import CAMERA, UNREAD_VIDEO_REASON
from taxastream.errors import UserError
from taxastream.storage.query import open_connection
from taxastream.storage.schemas import CORE_SCHEMAS, SCORES

_CONCENTRATION_UNITS = {
    "images": "images per litre",
    "cells": "cells per litre",
    "biovolume": "um3 per litre",
}

_CONSTANT_PARAMETERS = {
    "camera_instrument": CAMERA,
    "plankton_camera_instruments": [
        instrument for instrument, traits in INSTRUMENT_TRAITS.items() if traits.is_plankton_camera
    ],
    "epoch_offset_us": local_time.EPOCH_OFFSET_US,
    # A decimal, so that a share of exactly the limit compares as equal.
    "max_rejected_share": Decimal(str(MAX_REJECTED_SHARE)),
    "min_certain_confidence": events.MIN_CERTAIN_CONFIDENCE,
    "novelty_threshold": model_domain.NOVELTY_THRESHOLD,
    "unknown_threshold": model_domain.UNKNOWN_THRESHOLD,
    "unclassified_label": UNCLASSIFIED_LABEL,
    "unidentified_label": model_domain.UNIDENTIFIED_LABEL,
    "unread_video_reason": UNREAD_VIDEO_REASON,
}

_SELECTION_PARAMETERS = {
    "since": lambda session: session.selection.since,
    "until": lambda session: session.selection.until,
    "backfill_version": lambda session: session.selection.backfill,
    "site_grouping": lambda session: session.selection.per,
    "concentration_unit": lambda session: _CONCENTRATION_UNITS[session.selection.measure],
    "period_type": lambda session: session.selection.by,
    "period_format": lambda session: local_time.PERIOD_FORMATS.get(session.selection.by),
    "period_step": lambda session: local_time.get_period_step(session.selection),
    "tally_step": lambda session: local_time.get_tally_step(session.selection),
    "scanned_deployments": local_time.list_scanned_deployments,
    "scanned_time_range": local_time.compute_scanned_time_range,
}

# Facts about the data. Each lets DuckDB drop a column, a join or a whole relation that would change nothing.
_DATA_PARAMETERS = {
    "has_utc_offsets": lambda session: any(
        deployment.offset for deployment in session.localized_deployments.values()
    ),
    "has_active_hours": lambda session: any(
        deployment.active_hours for deployment in session.declared_deployments.values()
    ),
    "has_live_deployments": lambda session: any(
        deployment.live for deployment in session.declared_deployments.values()
    ),
    "has_audits": lambda session: session.has_rows("FROM audits"),
    "has_backlog": lambda session: session.has_rows("FROM predictions WHERE model_version IS NULL"),
    "has_camera_sites": lambda session: session.has_rows("FROM sites WHERE is_camera"),
    "has_image_copies": lambda session: session.has_rows("FROM raw_tallies WHERE has_copies"),
    "has_label_overrides": lambda session: session.has_rows(
        "SELECT 1 FROM current_labels UNION ALL SELECT 1 FROM detections"
    ),
    "has_overridden_images": lambda session: session.has_rows("FROM overridden_image_ids"),
    "has_measured_samples": lambda session: session.has_rows("FROM measured_samples"),
    "should_read_sampled_times": lambda session: (
        not session.get_parameter("has_measured_samples")
        or session.has_rows("FROM sample_sums ANTI JOIN measured_samples USING (deployment, sample_id)")
    ),
    "rejected_sample_ids": lambda session: session.fetch_column(
        "SELECT DISTINCT sample_id FROM partial_sample_rejects"
    ),
    "reject_heavy_deployments": lambda session: [
        name for (name,) in session.query_rows("reject_heavy_deployments")
    ],
    "silent_deployments": lambda session: [name for (name,) in session.query_rows("silent_deployments")],
}


def _build_confidence_band_cases() -> str:
    cases = [
        f"WHEN confidence_value < {threshold} THEN {band}"
        for band, threshold in enumerate(CONFIDENCE_THRESHOLDS)
    ]
    return f"{' '.join(cases)} ELSE {len(CONFIDENCE_THRESHOLDS)}"


def _build_overridden_id_expression(session: AnalysisSession) -> str:
    """Return SQL for an overridden image's id. A subquery would read every id even if it had no rows."""
    if not session.get_parameter("has_overridden_images"):
        return "NULL::TEXT"
    return "if(image_id IN (FROM overridden_image_ids), image_id, NULL)"


ANALYTICS_CATALOG = SqlCatalog(
    Path(__file__).with_name("sql"),
    parameters={**_CONSTANT_PARAMETERS, **_SELECTION_PARAMETERS, **_DATA_PARAMETERS},
    fragments={
        "analysis_time_predicate": sample_checks.build_analysis_time_predicate(),
        "backfilled_score_columns": ", ".join(
            f"if(backfilled.image_id IS NULL, adopted.{column}, backfilled.{column}) AS {column}"
            for column in SCORES.names
        ),
        "confidence_band_cases": _build_confidence_band_cases(),
        "domain_mismatch_predicate": model_domain.build_domain_mismatch_predicate,
        "implausible_number_flags": sample_checks.build_implausible_number_flags(),
        "implausible_time_predicate": sample_checks.build_implausible_time_predicate(),
        "interval_index": local_time.build_interval_index,
        "operating_span_predicate": local_time.build_operating_span_predicate,
        "overridden_image_id": _build_overridden_id_expression,
        "unrestricted_prediction_view": lambda session: session.get_unrestricted_view("predictions"),
    },
    row_providers={
        "active_spans": sites.build_active_span_rows,
        "corrections": corrections.build_correction_rows,
        "declared_sites": sites.build_declared_site_rows,
        "deployment_calendars": local_time.build_calendar_rows,
        "deployment_models": label_taxa.build_deployment_model_rows,
        "domain_mismatches": model_domain.find_domain_mismatches,
        "duplicate_labels": label_taxa.find_duplicate_labels,
        "event_assignments": events.build_event_assignment_rows,
        "event_markers": events.build_event_marker_rows,
        "inferred_outages": sites.build_inferred_outage_rows,
        "live_sites": sites.build_live_site_rows,
        "resolved_labels": label_taxa.build_resolved_label_rows,
        "solar_offsets": local_time.derive_solar_offsets,
    },
    preconditions={"taxon_counts": figures.check_dense_row_count},
)


@contextmanager
def connect_analysis_session(
    workspace: Workspace,
    selection: Selection,
    *,
    now: datetime,
    catalog: SqlCatalog = ANALYTICS_CATALOG,
    should_pool_stations: bool = False,
) -> Generator[AnalysisSession]:
    """Yield a session on one snapshot of the tables, without checking `selection` against them."""
    table_names = [*(CORE_SCHEMAS.keys() - {"images"}), "current_labels"]
    if selection.backfill:
        table_names.append("backfill")
    with open_connection(workspace, table_names, selection.as_of) as connection:
        session = AnalysisSession(
            connection, catalog, workspace, selection, now=now, should_pool_stations=should_pool_stations
        )
        if selection.backfill:
            _substitute_backfilled_scores(session)
        yield session


@contextmanager
def open_analysis_session(
    workspace: Workspace,
    selection: Selection,
    *,
    catalog: SqlCatalog = ANALYTICS_CATALOG,
    should_pool_stations: bool = False,
    clock: Clock = SYSTEM_CLOCK,
) -> Generator[AnalysisSession]:
    """Yield a session on one snapshot of the tables, in which the tallies are built.

    Raises:
        UserError: A deployment of `selection` does not exist, or its rank or taxonomy cannot be used.
    """
    with connect_analysis_session(
        workspace, selection, now=clock.now(), catalog=catalog, should_pool_stations=should_pool_stations
    ) as session:
        session.require("resolved_labels")
        _check_deployments_exist(session)
        yield session


def _substitute_backfilled_scores(session: AnalysisSession) -> None:
    """Replace the views of the stored predictions and detections, before any relation reads them."""
    session.require("apply_backfill")
    for table, detection_key in (("predictions", "NULL"), ("detections", "adopted.detection_id")):
        session.connection.execute(
            f"""ALTER VIEW {table} RENAME TO adopted_{table};
                CREATE TEMP VIEW {table} AS FROM apply_backfill(adopted_{table}, {detection_key})"""
        )


def _check_deployments_exist(session: AnalysisSession) -> None:
    site_names = set(session.fetch_column("SELECT deployment FROM sites"))
    for name in session.selection.deployments:
        # An undeclared deployment is no site if all its images are outside the selected dates.
        if name not in site_names and not session.has_rows("FROM predictions WHERE deployment = ?", name):
            raise UserError(f"There is no deployment {name!r}. `taxastream deployments list` shows them.")
