"""A survey from its files to its figures, through the commands."""

import csv
import io
import shutil
from pathlib import Path

import pytest

from infra.simulated_files import write_camera_card, write_detector_file
from taxastream.core.workspace import Workspace
from taxastream.media.hashing import compute_content_hash
from taxastream.storage.repositories.annotations import read_audited_content_hashes
from taxastream.training.dataset import build_dataset
from taxastream.training.inputs import read_training_inputs
from taxastream.training.recipe import load_recipe
from tests.support.commands import invoke_command, read_command_rows
from tests.support.tables import query_rows

CARD_COUNT = 200

pytestmark = pytest.mark.usefixtures("fake_backend")


def write_cards_and_sheet(cards_directory):
    """Write one frame per card, and a second one with a reset clock on card 7. Return the sheet's path."""
    for index in range(CARD_COUNT):
        capture_times = ["2024:05:02 10:00:00"]
        if index == 7:
            capture_times.append("2000:01:01 00:00:00")
        write_camera_card(cards_directory / f"Cam {index}" / "DCIM", capture_times, seed=index)
    write_detector_file(cards_directory / "md.json", {"Cam 3/DCIM/IMG0.JPG": []})
    sheet_path = cards_directory / "sheet.csv"
    sheet_lines = [f"cam-{index};01.05.2024;10.05.2024;2\n" for index in range(CARD_COUNT)]
    sheet_path.write_text("Deployment;Start;End;UTC offset\n" + "".join(sheet_lines))
    return sheet_path


def test_one_sheet_loads_every_card_after_a_dry_run_finds_a_misplaced_card(workspace, tmp_path):
    cards_directory = tmp_path / "cards"
    sheet_path = write_cards_and_sheet(cards_directory)
    misplaced_card = shutil.copytree(cards_directory / "Cam 1" / "DCIM", cards_directory / "Cam 2" / "again")

    planned_rows = read_command_rows(workspace, "load", sheet_path, "--dry-run")
    assert len(planned_rows) == CARD_COUNT
    assert [
        (row["deployment"], row["outside_dates"], row["copies_of"])
        for row in planned_rows
        if row["images"] > 1
    ] == [("cam-2", 0, "cam-1"), ("cam-7", 1, None)]
    assert "that cam-1 has too" in invoke_command(workspace, "load", sheet_path, should_succeed=False).stderr
    assert not (workspace / "tables").exists()

    shutil.rmtree(misplaced_card)
    assert (
        invoke_command(workspace, "load", sheet_path).stdout
        == "201 classified, 0 rejected, 0 already stored.\n"
    )
    empty_frames = query_rows(
        workspace, "SELECT deployment, hour(captured_at) AS utc_hour FROM predictions WHERE label = 'empty'"
    )
    assert empty_frames == [{"deployment": "cam-3", "utc_hour": 8}]

    clock_options = ["--shown", "2000-01-01", "--true", "2024-05-08 12:00", "--until", "2000-12-31"]
    invoke_command(workspace, "deployments", "fix-clock", "cam-7", *clock_options)
    invoke_command(workspace, "deployments", "outage", "cam-7", "2024-05-04", "2024-05-05")
    invoke_command(workspace, "deployments", "rename", "cam-7", "ridge")
    plot_path = tmp_path / "plot.svg"
    count_rows = read_command_rows(
        workspace, "counts", "--deployment", "ridge", "--by", "all", "--plot", plot_path
    )
    assert {row["effort"] for row in count_rows} == {8}
    assert sum(row["count"] for row in count_rows) == 2
    assert "ridge" in plot_path.read_text()
    assert (
        len(read_command_rows(workspace, "detection-history", "daphnia", "--occasion-days", "5"))
        == CARD_COUNT
    )


def test_audit_sheet_is_imported_as_labels_and_its_images_are_never_trained_on(
    workspace, simulated_lake, tmp_path
):
    image_directory = tmp_path / "audit images"
    invoke_command(workspace, "classify", simulated_lake / "val", "--deployment", "lake")
    sheet_text = invoke_command(
        workspace, "audit", "draw", "--images", "20", "--pictures", image_directory
    ).stdout
    answer_lines = [
        f"{row['image_id']},{Path(row['source']).parent.name}\n"
        for row in csv.DictReader(io.StringIO(sheet_text))
    ]
    answers_path = tmp_path / "answers.csv"
    answers_path.write_text("image_id,label\n" + "".join(answer_lines))

    assert (
        invoke_command(workspace, "labels", "import", answers_path).stdout
        == "20 labelled, 0 already stored.\n"
    )
    count_rows = read_command_rows(workspace, "counts", "--by", "all")
    assert {row["correction"] for row in count_rows} == {"audited"}
    assert all(row["count_low"] <= 12 <= row["count_high"] for row in count_rows)

    written_hashes = {compute_content_hash(path.read_bytes()) for path in image_directory.iterdir()}
    dataset = build_dataset(
        read_training_inputs([simulated_lake / "val"]),
        load_recipe("quick"),
        tmp_path / "run",
        read_audited_content_hashes(Workspace.open(workspace)),
    )
    training_hashes = {
        dataset.content_hashes[row] for image_set in dataset.image_sets.values() for row in image_set.rows
    }
    assert (len(written_hashes), len(training_hashes)) == (20, 40)
    assert written_hashes.isdisjoint(training_hashes)
