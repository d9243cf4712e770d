"""The routes of the overview and abundance pages, of images, and of one-off classification."""

import csv
import io
from datetime import UTC, datetime

import numpy as np
import pytest
from PIL import Image

from infra.simulated_files import create_noise_image, encode_image
from taxastream.core.workspace import Workspace
from taxastream.sources.simulator import draw_organism
from taxastream.storage.maintenance import maintain_tables
from taxastream.survey import Survey
from taxastream_services.tokens import TOKEN_VARIABLE
from tests.support.console import (
    CONSUMER_LAG,
    start_console_client,
    store_hourly_predictions,
    store_image_labels,
)
from tests.support.tables import append_rows, store_predictions


@pytest.fixture
def client(workspace, monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    with start_console_client(workspace) as console_client:
        yield console_client


@pytest.mark.usefixtures("fake_backend")
def test_one_image_is_classified_and_nothing_is_stored(workspace, client):
    image_bytes = encode_image(draw_organism("daphnia", np.random.default_rng(0)))

    prediction = client.post("/v1/classify", image_bytes).json

    assert (prediction["label"], prediction["member_labels"][0]) == ("daphnia", "daphnia")
    assert "not a JPEG" in client.post("/v1/classify", b"words").error_message
    assert "No model named 'sea'" in client.post("/v1/classify", b"words", model="sea").error_message
    assert client.post("/v1/classify", b"words", model="../default").status == 422
    assert not (workspace / "tables").exists()


def test_invalid_requests_and_damaged_tables_get_an_error_message(workspace, client):
    store_hourly_predictions(workspace, ["dirt"])

    assert "no deployment 'sea'" in client.get("/api/abundance", deployment="sea").error_message
    assert "by: Input should be" in client.get("/api/abundance", deployment="lake", by="eon").error_message
    assert "not a rank" in client.get("/api/abundance", deployment="lake", rank="clan").error_message
    assert "no earlier version" in client.post("/api/models/rollback", {"line": "default"}).error_message
    for path in workspace.glob("tables/predictions/*.parquet"):
        path.write_bytes(b"damaged")
    assert "predictions" in client.get("/api/review/doubtful", line="default").error_message


def fetch_overview_figures(client):
    """Return the figures of the only deployment."""
    [summary] = client.get("/api/overview").json["deployments"]
    [rejects] = client.get("/api/rejects").json
    return {
        "images": summary["images"],
        "per_hour": summary["per_hour"],
        "agreement": round(summary["recent_agreement"], 2),
        "lag_s": summary["lag_s"],
        "open_rejects": rejects["open"],
    }


def test_overview_follows_new_rows_compaction_and_retried_rejects(workspace, client):
    image_ids = store_hourly_predictions(
        workspace, ["dirt"] * 30, classified_at=datetime(2024, 5, 2, 5, 1, tzinfo=UTC)
    )
    rejected_ids = [image_ids[0], "a", "b"]
    rejects = [
        {"reject_id": image_id, "image_id": image_id, "deployment": "lake"} for image_id in rejected_ids
    ]
    append_rows(workspace, "rejects", rejects)
    expected_figures = {"images": 30, "per_hour": 1, "agreement": 0.9, "lag_s": 60, "open_rejects": 2}
    assert fetch_overview_figures(client) == expected_figures

    later_images = [("2024-05-09T10:00", "dirt", {"image_id": image_id}) for image_id in ("a", "c", "d")]
    classified_at = datetime(2024, 5, 9, 10, tzinfo=UTC)
    store_predictions(workspace, "lake", later_images, agreement=0.5, classified_at=classified_at)
    expected_figures = {"images": 33, "per_hour": 3 / 24, "agreement": 0.5, "lag_s": 0, "open_rejects": 1}
    assert fetch_overview_figures(client) == expected_figures

    maintain_tables(Workspace.open(workspace))
    assert fetch_overview_figures(client) == expected_figures
    assert client.get("/api/overview").json["lag_messages"] == CONSUMER_LAG


def fetch_chart_counts(client, taxon):
    """Return the count of `taxon` in each period of the time axis, with None for a gap."""
    chart = client.get("/api/abundance", deployment="lake").json
    [series] = (series for series in chart["series"] if series["taxon"] == taxon)
    counts_by_period = dict(zip(series["periods"], series["count"], strict=True))
    return [counts_by_period.get(period) for period in chart["periods"]]


def test_abundance_has_gaps_follows_labels_and_downloads_without_formulas(workspace, client):
    images = [("2024-05-01T10:00", "daphnia"), ("2024-05-01T11:00", "daphnia"), ("2024-05-03T10:00", "dirt")]
    image_ids = store_predictions(workspace, "lake", images)
    assert fetch_chart_counts(client, "daphnia") == [2, None, 0]

    store_image_labels(workspace, image_ids[0], "=1+1")
    assert fetch_chart_counts(client, "daphnia") == [1, None, 0]

    csv_text = client.get("/api/abundance.csv", deployment="lake").body.decode()
    rows = list(csv.DictReader(io.StringIO(csv_text)))
    assert list(rows[0]) == Survey(workspace).counts().column_names
    assert [row["taxon"] for row in rows if row["count"] == "1"] == ["'=1+1", "daphnia", "dirt"]


def test_image_is_served_without_its_metadata(workspace, client):
    [image_id] = store_hourly_predictions(workspace, ["dirt"])
    original = create_noise_image()
    stored_bytes = encode_image(original, "TIFF", description="Vulpes vulpes")
    append_rows(workspace, "images", [{"image_id": image_id, "bytes": stored_bytes}])

    served_bytes = client.get(f"/api/images/{image_id}").body

    served_image = Image.open(io.BytesIO(served_bytes))
    assert served_image.format == "PNG"
    assert served_image.tobytes() == original.tobytes()
    assert b"Vulpes vulpes" not in served_bytes
    last_image = client.get("/api/images/last", deployment="lake", captured_at="2024-05-01T00:00:00Z")
    assert last_image.body == served_bytes
    assert "expired" in client.get("/api/images/gone").error_message
