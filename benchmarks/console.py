"""Times each page of the console on a workspace of simulated rows.

    python -m benchmarks.console TRAINED_WORKSPACE DIRECTORY --rows 10000000

The first run populates DIRECTORY, with the models of TRAINED_WORKSPACE. Later runs reuse it.
"""

import argparse
import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlencode
from urllib.request import Request, urlopen

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from deltalake import write_deltalake
from PIL import Image

from taxastream.analytics.selection import Selection
from taxastream.core.workspace import Workspace
from taxastream.domain.deployment import Deployment
from taxastream.domain.records import PersonLabel
from taxastream.media.decoding import encode_png
from taxastream.models.layout import ModelVersion
from taxastream.models.registry import ModelRegistry
from taxastream.review.audits import draw_audit, read_pending_audit_sheet
from taxastream.review.image_cache import PAGE_SIZE
from taxastream.review.label_store import store_labels
from taxastream.storage.delta_tables import WRITER_PROPERTIES
from taxastream.storage.keyed_table import KeyedDeltaTable
from taxastream.storage.query import run_query
from taxastream.storage.repository_set import RepositorySet
from taxastream.storage.schemas import SCHEMAS
from taxastream_services.console.server import run_console
from taxastream_services.tokens import TOKEN_VARIABLE

_START_TIME = datetime(2024, 1, 1)
_SIMULATED_DURATION = timedelta(days=365)
# Files come out near the 64 MiB of a compacted table. The images are tiny, so that they fit on a disk.
_ROWS_PER_FILE = 400_000
_IMAGE_PADDING_BYTES = 100
_ROWS_PER_REJECT = 10_000
_PENDING_AUDIT_COUNT = 200
_BROWSER_CONNECTION_COUNT = 6
_PREDICTIONS_QUERY = """
    SELECT strftime(capture_time, '%Y%m%dT%H%M%S-') || left(md5(row_index::TEXT), 24) || '-'
               || left(sha256(deployment), 8) AS image_id,
           deployment, capture_time AT TIME ZONE 'UTC' AS captured_at, capture_time::TEXT AS instrument_time,
           deployment || '/' || epoch_us(capture_time) || '.jpeg' AS source, $version AS model_version, label,
           1 - uncertainty AS confidence, 1 - uncertainty AS agreement, random() AS novelty,
           20 + row_index % 200 AS diameter_px, random() AS divergence,
           [label, label, label] AS member_labels, $labels[:5] AS top_labels,
           [1 - uncertainty, uncertainty / 2, uncertainty / 4, uncertainty / 8, uncertainty / 16]
               AS top_probabilities,
           captured_at + INTERVAL 2 SECOND AS classified_at, classified_at AS stored_at, false AS is_copy,
           if(deployment = 'forest', 'camera', 'spc') AS instrument
    FROM (SELECT row_index, $start_time + to_microseconds(row_index * $step_us) AS capture_time,
                 0.7 * random() ** 4 AS uncertainty,
                 if(row_index // 10 % 100 = 1, 'forest', if(row_index % 3 = 0, 'bay', 'lake')) AS deployment,
                 $labels[1 + floor(random() ** 2 * len($labels))::INT] AS label
          FROM range($start_index, $stop_index) indexes(row_index))"""


def populate_workspace(workspace: Workspace, model: ModelVersion, row_count: int) -> None:
    """Simulate a year of two plankton cameras and a camera trap, with rejects, an audit and other labels."""
    repositories = RepositorySet(workspace.tables)
    rng = np.random.default_rng(0)
    end_time = _START_TIME + _SIMULATED_DURATION
    deployments = [
        Deployment(name=name, ml_per_frame=1, frames_per_s=1, start=_START_TIME, end=end_time)
        for name in ("lake", "bay")
    ]
    deployments.append(Deployment(name="forest", kind="camera", start=_START_TIME, end=end_time))
    repositories.declare_deployments(deployments)

    for start_index in range(0, row_count, _ROWS_PER_FILE):
        parameters = {
            "version": model.version,
            "labels": model.manifest.labels,
            "start_time": _START_TIME,
            "step_us": _SIMULATED_DURATION // timedelta(microseconds=row_count),
            "start_index": start_index,
            "stop_index": min(start_index + _ROWS_PER_FILE, row_count),
        }
        predictions = duckdb.sql(_PREDICTIONS_QUERY, params=parameters).to_arrow_table()
        _append_predictions_with_images_and_rejects(repositories, predictions, rng)

    draw_audit(workspace, Selection(by="month", deployments=["lake"]), min(1200, row_count // 10), seed=0)
    answered_ids = read_pending_audit_sheet(workspace)["image_id"].to_pylist()[_PENDING_AUDIT_COUNT:]
    sampled_ids = run_query(workspace, "SELECT image_id FROM predictions USING SAMPLE 3000")["image_id"]
    labels_by_image = {
        image_id: [PersonLabel(str(rng.choice(model.manifest.labels)), "simulation")]
        for image_id in answered_ids + sampled_ids.to_pylist()
    }
    store_labels(workspace, labels_by_image, "simulation")


def _append_predictions_with_images_and_rejects(
    repositories: RepositorySet, predictions: pa.Table, rng: np.random.Generator
) -> None:
    prediction_columns = dict(zip(predictions.column_names, predictions.columns, strict=True))
    _append_data_file(repositories.predictions, prediction_columns)

    png_bytes = encode_png(Image.new("RGB", (8, 8), "teal"))
    image_bytes = pa.array([png_bytes + rng.bytes(_IMAGE_PADDING_BYTES) for _ in range(len(predictions))])
    _append_data_file(repositories.images, {"image_id": predictions["image_id"], "bytes": image_bytes})

    # With another hash in its id, a reject has no prediction and stays open.
    reject_ids = pc.utf8_replace_slice(predictions["image_id"][::_ROWS_PER_REJECT], 16, 20, "dead")
    reject_deployments = predictions["deployment"][::_ROWS_PER_REJECT]
    _append_data_file(
        repositories.rejects,
        {"reject_id": reject_ids, "image_id": reject_ids, "deployment": reject_deployments},
    )


def _append_data_file(repository: KeyedDeltaTable, columns: Mapping[str, Any]) -> None:
    """Append `columns`, and nulls for the others, without the repository's duplicate check."""
    schema = SCHEMAS[repository.table_name]
    nulls = pa.nulls(len(columns["image_id"]))
    table = pa.table({name: columns.get(name, nulls) for name in schema.names}).cast(schema)
    write_deltalake(repository.delta, table, mode="append", writer_properties=WRITER_PROPERTIES)


class ApiClient:
    def __init__(self, console_url: str, token: str) -> None:
        self._console_url = console_url
        self._headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}

    def send_request(self, route: str, json_body: object = None, /, **query: object) -> Any:
        """POST `json_body` to /api/`route`, or GET without one. Return parsed JSON, or else the bytes."""
        data = None if json_body is None else json.dumps(json_body).encode()
        request = Request(f"{self._console_url}/api/{route}?{urlencode(query)}", data, self._headers)
        with urlopen(request) as response:
            is_json = response.headers.get_content_type() == "application/json"
            return json.load(response) if is_json else response.read()


def time_twice_and_print[Result](row_title: str, operation: Callable[[], Result]) -> Result:
    """Print a table row with the wall and CPU time of a first and a repeated call."""
    durations_s = []
    for _ in range(2):
        wall_start_s = time.perf_counter()
        cpu_start_s = time.process_time()
        result = operation()
        durations_s += [time.perf_counter() - wall_start_s, time.process_time() - cpu_start_s]
    print(f"| {row_title} |", *(f"{duration_s:.2f} |" for duration_s in durations_s), flush=True)
    return result


def time_queue_page(client: ApiClient, row_title: str, queue_name: str, /, **query: object) -> list[str]:
    """Time the first page of a review queue and then its images, and return their ids."""
    page = time_twice_and_print(
        row_title, lambda: client.send_request(f"review/{queue_name}", line="default", **query)
    )
    image_ids = [card["image_id"] for card in page["cards"][:PAGE_SIZE]]
    image_routes = [f"images/{image_id}" for image_id in image_ids]
    with ThreadPoolExecutor(_BROWSER_CONNECTION_COUNT) as executor:
        time_twice_and_print(
            f"  its {len(image_ids)} images", lambda: list(executor.map(client.send_request, image_routes))
        )
    return image_ids


def time_all_pages(client: ApiClient) -> None:
    def time_get_request(row_title: str, route: str, /, **query: object) -> Any:
        return time_twice_and_print(row_title, lambda: client.send_request(route, **query))

    print("| Request | First, s | Its CPU, s | Repeated, s | Its CPU, s |")
    print("| --- | --- | --- | --- | --- |")
    time_twice_and_print(
        "Overview", lambda: [client.send_request("choices"), client.send_request("overview")]
    )
    time_get_request("  its open rejects", "rejects")
    chart = time_get_request("Abundance, 90 days by day", "abundance", deployment="lake")
    time_get_request("Abundance, all by week", "abundance", deployment="lake", by="week", days=0)
    time_get_request("Abundance of a camera trap", "abundance", deployment="forest")

    series = chart["series"][0]
    point_query = {"deployment": "lake", "period": chart["periods"][40], "path": series["path"]}
    time_queue_page(client, "Images behind a point", "point", **point_query)
    time_queue_page(client, "Random audit", "audit")
    time_queue_page(client, "One taxon", "taxon", taxon=series["taxon"])
    time_queue_page(client, "Camera events", "events", deployment="forest")
    uncertain_ids = time_queue_page(client, "Uncertain", "doubtful")

    def label_page_and_undo() -> None:
        labels = {image_id: [series["taxon"]] for image_id in uncertain_ids}
        submission = {"line": "default", "queue": "doubtful", "by": "simulation", "labels": labels}
        change_id = client.send_request("labels", submission)["change"]
        client.send_request(f"labels/{change_id}/undo", {})

    time_twice_and_print("Label a page, and undo it", label_page_and_undo)
    time_get_request("Models", "models")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trained_workspace", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rows", type=int, default=10_000_000)
    arguments = parser.parse_args()

    workspace = Workspace.open(arguments.directory)
    if not workspace.root.exists():
        shutil.copytree(arguments.trained_workspace / "models", workspace.root / "models")
        populate_workspace(workspace, ModelRegistry(workspace).get_current_model("default"), arguments.rows)
    row_count = run_query(workspace, "SELECT count(*) FROM predictions")[0][0].as_py()
    print(f"{row_count:,} rows\n")

    token = secrets.token_hex()
    os.environ[TOKEN_VARIABLE] = token
    with run_console(workspace, "127.0.0.1:0", "default") as url:
        time_all_pages(ApiClient(url, token))


if __name__ == "__main__":
    main()
