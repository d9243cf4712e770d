"""The time and peak memory of `taxastream alerts check` with many deployments and classes.

python -m benchmarks.alerts TRAINED_WORKSPACE OUTPUT_DIRECTORY
"""

import argparse
import json
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import duckdb

from benchmarks.cost import CLI_ARGUMENTS, measure_process_cost
from taxastream.alerts.state import get_state_directory
from taxastream.core.alert_settings import HISTORY_DAYS
from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream.core.workspace import Workspace
from taxastream.domain.deployment import Deployment
from taxastream.models.registry import ModelRegistry
from taxastream.storage.schemas import PREDICTIONS, conform_to_schema
from taxastream.storage.writer import BatchRows, BatchWriter

# Each deployment gets the same skewed sequence of labels every day, so nothing blooms.
_PREDICTIONS_QUERY = """
    SELECT strftime(captured_at, '%Y%m%dT%H%M%S-') || md5(concat_ws(' ', site, day, position)) AS image_id,
           captured_at, captured_at AS clock_time, true AS clock_has_zone, 'site-' || site AS deployment,
           $model_version AS model_version, 0.9 AS confidence,
           $labels[1 + floor((position / $daily_image_count) ** 3 * len($labels))::INT] AS label
    FROM (SELECT site, day, position, $now - to_days(day::INT) - to_seconds(position) AS captured_at
          FROM range($deployment_count) sites(site), range($day_count) days(day),
               range($daily_image_count) positions(position))"""


def populate_workspace(
    workspace: Workspace, deployment_count: int, class_count: int, daily_image_count: int
) -> None:
    """Give the current model `class_count` labels, and store `HISTORY_DAYS` of simulated predictions."""
    model = ModelRegistry(workspace).get_current_model(DEFAULT_MODEL_NAME)
    labels = [f"class-{index}" for index in range(class_count)]
    manifest_path = Path(model.manifest_path)
    manifest = json.loads(manifest_path.read_text()) | {"labels": labels, "lineages": {}, "non_living": []}
    manifest_path.write_text(json.dumps(manifest))

    now = datetime.now(UTC)
    start = now.replace(tzinfo=None) - timedelta(days=HISTORY_DAYS)
    writer = BatchWriter(workspace.tables)
    writer.repositories.declare_deployments(
        [
            Deployment(name=f"site-{index}", start=start, live=True, ml_per_frame=1, frames_per_s=1)
            for index in range(deployment_count)
        ]
    )
    parameters = {
        "model_version": model.version,
        "labels": labels,
        "now": now,
        "deployment_count": deployment_count,
        "day_count": HISTORY_DAYS,
        "daily_image_count": daily_image_count,
    }
    predictions = duckdb.sql(_PREDICTIONS_QUERY, params=parameters).to_arrow_table()
    writer.commit_batch(BatchRows(conform_to_schema(predictions, PREDICTIONS)), {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trained_workspace", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--deployments", type=int, default=50)
    parser.add_argument("--classes", type=int, default=2000)
    parser.add_argument("--daily-images", type=int, default=100)
    arguments = parser.parse_args()

    workspace = Workspace.open(arguments.output_directory)
    if not workspace.root.exists():
        shutil.copytree(arguments.trained_workspace / "models", workspace.root / "models")
        populate_workspace(workspace, arguments.deployments, arguments.classes, arguments.daily_images)
    shutil.rmtree(get_state_directory(workspace), ignore_errors=True)
    cost = measure_process_cost(*CLI_ARGUMENTS, "alerts", "check", "--workspace", workspace.root)
    print(f"First check: {cost}")


if __name__ == "__main__":
    main()
