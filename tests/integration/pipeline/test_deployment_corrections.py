"""Clock corrections and renames of deployments that already have images, or a running feed."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from threading import Event

import pytest
from deltalake import DeltaTable

from infra.simulated_files import create_noise_image, encode_image, write_camera_card, write_ifcb_bin
from taxastream.core.workspace import Workspace
from taxastream.domain.deployment import Deployment
from taxastream.domain.records import Box, ImageRecord, PersonLabel
from taxastream.pipeline.deployment_edits import correct_clock
from taxastream.pipeline.deployment_rename import rename_deployment
from taxastream.review.label_store import store_labels
from taxastream.storage.maintenance import maintain_tables
from taxastream.survey import Selection, Survey
from tests.support.pipeline import classify_as_fox, classify_path, send_batches, sum_counts_over_taxa
from tests.support.tables import (
    declare_deployment,
    open_repositories,
    open_writer,
    query_rows,
    read_column,
    store_predictions,
)

MAY_1_TIMES = ["2024:05:01 10:00:00", "2024:05:01 23:30:00"]

pytestmark = pytest.mark.usefixtures("fake_backend")


def create_frame(seed, deployment):
    return ImageRecord(deployment, f"{seed}.jpg", encode_image(create_noise_image(seed)))


def label_images_as_fox(workspace, image_ids):
    labels_by_image = {image_id: [PersonLabel("fox")] for image_id in image_ids}
    store_labels(Workspace.open(workspace), labels_by_image, "import")


def list_image_ids(workspace):
    return [row["image_id"] for row in query_rows(workspace, "SELECT image_id FROM predictions")]


def test_clock_correction_moves_stored_images_and_as_of_reproduces_the_earlier_counts(workspace, tmp_path):
    opened_workspace = Workspace.open(workspace)
    card_directory = write_camera_card(tmp_path / "card", [*MAY_1_TIMES, "2000:01:01 00:10:00"])
    classify_path(workspace, card_directory)
    earlier_counts = Survey(workspace).counts()
    counted_at = datetime.now(UTC)

    declare_deployment(workspace, "lake", utc_offset="+2")
    retimed_count = correct_clock(
        opened_workspace,
        "lake",
        shown_time=datetime(2000, 1, 1),
        true_time=datetime(2024, 5, 3, 12),
        last_reading=datetime(2001, 1, 1),
    )
    assert retimed_count == 1
    assert classify_path(workspace, card_directory).already_stored_count == 3
    query = "SELECT strftime(captured_at, '%m-%d %H:%M') AS utc_time FROM predictions ORDER BY 1"
    utc_times = [row["utc_time"] for row in query_rows(workspace, query)]
    assert utc_times == ["05-01 08:00", "05-01 21:30", "05-03 10:10"]

    rename_deployment(opened_workspace, "lake", "ridge")
    label_images_as_fox(workspace, list_image_ids(workspace)[:1])
    maintain_tables(opened_workspace)
    for table_directory in (workspace / "tables").glob("*/"):
        DeltaTable(table_directory).vacuum(0, dry_run=False, enforce_retention_duration=False)
    assert Survey(workspace).counts(Selection(as_of=counted_at)).equals(earlier_counts)
    assert sum_counts_over_taxa(workspace) == [
        ("ridge", "2024-05-01", 2, None),
        ("ridge", "2024-05-03", 1, None),
    ]


def test_utc_offset_reaches_every_image_of_a_concurrent_writer(workspace):
    image = ("2024-05-01T10:00", "dirt")
    image_ids = store_predictions(workspace, "lake", [image] * 200)
    stop_event = Event()

    def write_until_stopped():
        written_ids = []
        while not stop_event.is_set():
            written_ids += store_predictions(workspace, "lake", [image] * 3)
        return written_ids

    with ThreadPoolExecutor(1) as executor:
        concurrent_ids = executor.submit(write_until_stopped)
        try:
            repositories = open_repositories(workspace, max_revision_rows=50)
            repositories.declare_deployments([Deployment(name="lake", utc_offset="+01:00")])
        finally:
            stop_event.set()

    rows = query_rows(workspace, "SELECT image_id, hour(captured_at) AS hour FROM predictions ORDER BY 1")
    expected_ids = sorted(image_ids + concurrent_ids.result())
    assert rows == [{"image_id": image_id, "hour": 9} for image_id in expected_ids]


def test_rename_keeps_labels_counts_each_image_once_and_frees_the_name(workspace, tmp_path, caplog):
    card_directory = write_camera_card(tmp_path / "card", MAY_1_TIMES)
    classify_path(workspace, card_directory, "rigde")
    label_images_as_fox(workspace, list_image_ids(workspace))
    classify_path(workspace, card_directory / "IMG0.JPG", "ridge")
    assert "already stored under 'rigde'" in caplog.text
    Survey(workspace).counts()
    assert "ridge and rigde (1)" in caplog.text

    assert rename_deployment(Workspace.open(workspace), "rigde", "ridge") == 1

    assert classify_path(workspace, card_directory, "ridge").already_stored_count == 2
    caplog.clear()
    [fox] = Survey(workspace).counts(sparse=True).to_pylist()
    assert (fox["deployment"], fox["taxon"], fox["count"]) == ("ridge", "fox", 2)
    assert caplog.text == ""

    classify_path(workspace, write_camera_card(tmp_path / "other", MAY_1_TIMES, seed=1), "rigde")
    counts = [(deployment, count) for deployment, _, count, _ in sum_counts_over_taxa(workspace)]
    assert counts == [("ridge", 2), ("rigde", 2)]


def test_rename_moves_samples(workspace, tmp_path):
    classify_path(workspace, write_ifcb_bin(tmp_path / "bins"), "lak")
    rename_deployment(Workspace.open(workspace), "lak", "lake")
    classify_path(workspace, tmp_path / "bins", "lake")
    assert sum_counts_over_taxa(workspace) == [("lake", "2024-05-01", 3, 750)]


def test_rename_moves_audits_and_keeps_the_time_of_their_draw(tmp_path):
    writer = open_writer(tmp_path)
    send_batches(writer, [create_frame(1, "rigde")])
    [image_id] = read_column(writer, "image_id")
    audits = writer.repositories.audits
    [audit] = audits.append_rows([{"audit_id": "1", "image_id": image_id, "deployment": "rigde"}]).to_pylist()

    rename_deployment(Workspace.open(tmp_path), "rigde", "o'ridge")

    assert audits.read_rows().to_pylist() == [audit | {"deployment": "o'ridge"}]


def test_joining_deployments_moves_screenings_to_the_kept_image(tmp_path):
    writer = open_writer(tmp_path)
    boxed_frame = replace(create_frame(1, "rigde"), boxes=(Box("person", 0.9, 0, 0, 0.5, 0.5),))
    send_batches(writer, [boxed_frame], [create_frame(1, "ridge")])

    rename_deployment(Workspace.open(tmp_path), "rigde", "ridge")

    [image_id] = read_column(writer, "image_id")
    screenings = writer.repositories.screenings.read_rows(f"image_id = '{image_id}'")
    assert sorted(screenings["result"].to_pylist()) == ["checked", "person"]


def test_joining_deployments_with_their_own_dates_does_not_move_outages(workspace, tmp_path):
    declare_deployment(workspace, "c1", start="2024-05-01", end="2024-05-10")
    declare_deployment(workspace, "c2", start="2024-04-01", end="2024-05-10", outages="2024-05-01")
    classify_path(workspace, write_camera_card(tmp_path / "card", MAY_1_TIMES), "c2")

    rename_deployment(Workspace.open(workspace), "c2", "c1")

    totals = [row[:4] for row in sum_counts_over_taxa(workspace, "effort", by="all")]
    assert totals == [("c1", "all", 10, 2), ("c2", "all", 39, 0)]


def test_running_feed_follows_a_rename_until_the_former_name_is_declared_again(tmp_path):
    writer = open_writer(tmp_path)
    send_batches(writer, [create_frame(1, "rigde")])
    pending_renames = [("rigde", "ridge")]

    def rename_once_and_classify(inputs):
        if pending_renames:
            rename_deployment(Workspace.open(tmp_path), *pending_renames.pop())
        return classify_as_fox(inputs)

    batches = [[create_frame(2, "rigde")], [create_frame(1, "rigde"), create_frame(3, "rigde")]]
    send_batches(writer, *batches, classify=rename_once_and_classify)
    assert read_column(writer, "deployment") == ["ridge"] * 3

    writer.repositories.declare_deployments([Deployment(name="rigde")])
    send_batches(writer, [create_frame(4, "rigde")])
    assert read_column(writer, "deployment") == ["ridge"] * 3 + ["rigde"]
