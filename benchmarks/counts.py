"""Times `taxastream counts --by day` over simulated rows, beside one plain GROUP BY in DuckDB.

The workspace needs a model and no tables. It is populated once, and can then be timed again.
"""

import argparse
from datetime import UTC, datetime, timedelta
from pathlib import Path

import duckdb
from deltalake import write_deltalake

from benchmarks.cost import CLI_ARGUMENTS, measure_process_cost
from taxastream.core.workspace import Workspace
from taxastream.domain.deployment import Deployment, Outage
from taxastream.domain.records import PersonLabel, SampleRecord
from taxastream.models.registry import ModelRegistry
from taxastream.review.audits import draw_audit, read_pending_audit_sheet
from taxastream.review.label_store import store_labels
from taxastream.storage.delta_tables import WRITER_PROPERTIES, table_exists
from taxastream.storage.repository_set import RepositorySet
from taxastream.storage.schemas import PREDICTIONS, conform_to_schema
from taxastream.survey import Selection

_START_TIME = datetime(2023, 1, 1)
_DAY_COUNT = 730
_ROWS_PER_FILE = 500_000
# By instrument, the images that share a deployment and a time: a bin, a frame's crops, or a burst.
_IMAGES_PER_GROUP = {"ifcb": 2000, "spc": 20, "camera": 3}

_PREDICTIONS_QUERY = """
    SELECT strftime(utc_time, '%Y%m%dT%H%M%S-') || left(md5(row_index::TEXT), 24) || '-'
               || left(md5(deployment), 8) AS image_id,
           deployment, utc_time AT TIME ZONE 'UTC' AS captured_at,
           if($instrument = 'ifcb', 'bin' || group_index, NULL) AS sample_id,
           $model_version AS model_version, 1 - (hash(-row_index) / 2 ** 64) ** 8 / 2 AS confidence,
           random() AS agreement, random() AS novelty, true AS clock_has_zone,
           if($instrument = 'camera' AND hash(group_index) % 10 < 8, 'empty',
              $labels[1 + floor(len($labels) * (label_hash / 2 ** 64) ** 3)::INT]) AS label,
           $instrument AS instrument, false AS is_copy, now() AS stored_at, now() AS arrived_at
    FROM (SELECT range AS row_index, range // $images_per_group AS group_index,
                 'd' || group_index % $deployment_count AS deployment,
                 hash(if($instrument = 'camera', -group_index, range)) AS label_hash,
                 $start_time + to_seconds(floor(group_index * $group_interval_s)) AS utc_time
          FROM range($start_index, $end_index))"""

_BASELINE_SCRIPT = """
import sys, duckdb
from deltalake import DeltaTable
predictions = DeltaTable(sys.argv[1]).to_pyarrow_dataset()
duckdb.sql("SELECT deployment, captured_at::DATE, label, count(*) FROM predictions GROUP BY ALL").fetchall()
"""


def populate_workspace(workspace: Workspace, row_count: int, deployment_count: int, instrument: str) -> None:
    """Store groups of images, for each deployment in turn. A camera's bursts are mostly empty."""
    repositories = RepositorySet(workspace.tables)
    repositories.deployments.store_deployments(
        [build_deployment(f"d{index}", instrument) for index in range(deployment_count)]
    )
    images_per_group = _IMAGES_PER_GROUP[instrument]
    group_interval_s = _DAY_COUNT * 86_400 * images_per_group / row_count
    if instrument == "ifcb":
        samples = [
            SampleRecord(
                f"d{index % deployment_count}",
                f"bin{index}",
                expected_images=images_per_group,
                started_at=_START_TIME.replace(tzinfo=UTC) + timedelta(seconds=int(index * group_interval_s)),
                volume_ml=5,
            )
            for index in range(row_count // images_per_group)
        ]
        repositories.store_samples(samples)

    model = ModelRegistry(workspace).get_current_model("default")
    for start_index in range(0, row_count, _ROWS_PER_FILE):
        parameters = {
            "instrument": instrument,
            "model_version": model.version,
            "labels": model.manifest.labels,
            "images_per_group": images_per_group,
            "deployment_count": deployment_count,
            "start_time": _START_TIME,
            "group_interval_s": group_interval_s,
            "start_index": start_index,
            "end_index": min(row_count, start_index + _ROWS_PER_FILE),
        }
        rows = conform_to_schema(
            duckdb.sql(_PREDICTIONS_QUERY, params=parameters).to_arrow_table(), PREDICTIONS
        )
        write_deltalake(
            repositories.predictions.delta, rows, mode="append", writer_properties=WRITER_PROPERTIES
        )


def build_deployment(name: str, instrument: str) -> Deployment:
    is_continuous_camera = instrument == "spc"
    return Deployment(
        name=name,
        utc_offset="+01:00",
        start=_START_TIME,
        end=_START_TIME + timedelta(days=_DAY_COUNT),
        outages=(Outage(start=_START_TIME + timedelta(days=100), end=_START_TIME + timedelta(days=110)),),
        ml_per_frame=1 if is_continuous_camera else None,
        frames_per_s=1 if is_continuous_camera else None,
    )


def draw_and_answer_audit(workspace: Workspace, image_count: int) -> None:
    """Every answer is the model's first label."""
    draw = draw_audit(workspace, Selection(by="month"), image_count)
    image_ids = read_pending_audit_sheet(workspace, draw)["image_id"].to_pylist()
    label = PersonLabel(ModelRegistry(workspace).get_current_model("default").manifest.labels[0])
    store_labels(workspace, {image_id: [label] for image_id in image_ids}, "simulated")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument("--deployments", type=int, default=10)
    parser.add_argument("--kind", choices=_IMAGES_PER_GROUP, default="ifcb")
    parser.add_argument("--audit", type=int, default=0, help="First draw and answer an audit of this size.")
    arguments = parser.parse_args()
    workspace = Workspace.open(arguments.workspace)
    if not table_exists(workspace.tables, "predictions"):
        populate_workspace(workspace, arguments.rows, arguments.deployments, arguments.kind)
    if arguments.audit:
        draw_and_answer_audit(workspace, arguments.audit)
    counts_cost = measure_process_cost(
        *CLI_ARGUMENTS, "--workspace", workspace.root, "counts", "--format", "csv"
    )
    baseline_cost = measure_process_cost("-c", _BASELINE_SCRIPT, f"{workspace.tables}/predictions")
    print(f"counts --by day: {counts_cost}")
    print(f"DuckDB over the Delta table, labels alone: {baseline_cost}")
    print(f"Ratio: {baseline_cost.duration_s / counts_cost.duration_s:.1f}x")


if __name__ == "__main__":
    main()
