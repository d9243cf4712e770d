"""The main commands, invoked in this process on real models and tables."""

import csv
import io
import json
import shutil
from collections import Counter
from datetime import UTC, datetime

import pytest
from deltalake import DeltaTable
from PIL import Image

from infra.local_kafka import find_free_port
from infra.simulated_files import create_exif, create_noise_image, encode_image
from taxastream.domain.records import UNREAD_VIDEO_REASON, ImageRecord
from tests.support.commands import invoke_command, read_command_rows
from tests.support.pipeline import reject_every_input, send_batches
from tests.support.tables import open_writer, query_rows


@pytest.fixture(scope="module")
def classified_workspace(trained_template, simulated_lake, simulated_season, tmp_path_factory):
    root = shutil.copytree(trained_template, tmp_path_factory.mktemp("classified") / "workspace")
    result = invoke_command(root, "classify", simulated_lake / "season", "--deployment", "lake")
    assert result.stdout.startswith(f"{len(simulated_season)} classified")
    return root


def read_delta_rows(workspace, table_name):
    """Read a table without taxastream's own code, as another engine would."""
    return DeltaTable(workspace / "tables" / table_name).to_pyarrow_dataset().to_table().to_pylist()


def test_each_image_gets_one_row_with_its_label_and_scores(classified_workspace, simulated_season):
    stored_rows = read_delta_rows(classified_workspace, "predictions")
    true_labels = {str(path): label for path, label in simulated_season.items()}
    assert sorted(row["source"] for row in stored_rows) == sorted(true_labels)
    assert sum(row["label"] == true_labels[row["source"]] for row in stored_rows) > 0.9 * len(stored_rows)
    for row in stored_rows:
        assert all(0 <= row[score] <= 1 for score in ("confidence", "agreement", "divergence", "novelty"))
        assert row["vote_share"] == row["member_labels"].count(row["label"]) / row["members_run"]
        assert row["members_run"] == (2 if row["route"] == "quorum" else 3)
        assert row["label"] == row["quorum_label"] or row["route"] != "quorum"
        assert 0 <= row["quorum_agreement"] <= 1
        assert (row["top_labels"][0], row["top_probabilities"][0]) == (row["label"], row["confidence"])
        assert f"{row['captured_at']:%Y-%m-%d}" in row["source"]


def test_crops_are_stored_whole(classified_workspace, simulated_season):
    stored_rows = read_delta_rows(classified_workspace, "images")
    assert sorted(row["bytes"] for row in stored_rows) == sorted(
        path.read_bytes() for path in simulated_season
    )


def test_a_copy_of_the_same_directory_adds_nothing(
    classified_workspace, simulated_lake, simulated_season, tmp_path
):
    copy = shutil.copytree(simulated_lake / "season", tmp_path / "copy")
    assert (
        invoke_command(classified_workspace, "classify", copy, "--deployment", "lake").stdout
        == f"0 classified, 0 rejected, {len(simulated_season)} already stored.\n"
    )
    assert read_command_rows(classified_workspace, "sql", "select count(*) as n from predictions") == [
        {"n": len(simulated_season)}
    ]


def test_counts_roll_labels_up_by_month(classified_workspace):
    orders = {
        "asterionella": "Fragilariales",
        "fragilaria": "Fragilariales",
        "daphnia": "Anomopoda",
        "cyclops": "Cyclopoida",
        "dirt": "dirt",
    }
    expected = Counter(
        (row["captured_at"][:7], orders[row["label"]])
        for row in read_command_rows(classified_workspace, "sql", "from predictions")
    )
    count_rows = read_command_rows(
        classified_workspace, "counts", "--by", "month", "--rank", "Order", "--sparse"
    )
    assert sorted(((row["period"], row["taxon"]), row["count"]) for row in count_rows) == sorted(
        expected.items()
    )


def test_bad_files_become_rejects_once_and_the_others_are_classified(workspace, tmp_path):
    files = {
        "good.jpg": encode_image(create_noise_image()),
        "half.jpg": encode_image(create_noise_image(1))[:900],
        "a.png": b"",
        "other/a.png": b"",
        "=text.jpg": b"hello",
    }
    (tmp_path / "in" / "other").mkdir(parents=True)
    for name, data in files.items():
        (tmp_path / "in" / name).write_bytes(data)
    outputs = [
        invoke_command(workspace, "classify", tmp_path / "in", "--deployment", "=it's").stdout
        for _ in range(2)
    ]
    assert outputs == [
        f"{new_count} classified, 4 rejected, {1 - new_count} already stored.\n" for new_count in (1, 0)
    ]
    rejects = read_command_rows(
        workspace, "sql", "select split_part(source, '/in/', 2) as name, bytes, reason from open_rejects"
    )
    assert sorted((row["name"], bytes.fromhex(row["bytes"])) for row in rejects) == sorted(
        item for item in files.items() if item[0] != "good.jpg"
    )
    assert all(row["reason"] for row in rejects)
    [status] = csv.DictReader(io.StringIO(invoke_command(workspace, "status", "--format", "csv").stdout))
    assert (status["deployment"], status["images"], status["open_rejects"], status["last_captured_at"]) == (
        "'=it's",
        "1",
        "4",
        "",
    )


def test_odd_names_are_only_text_and_videos_are_reported(workspace, tmp_path):
    names = ["UPPER.JPG", "v1.2 of the lake.jpeg", "プランクトン №7.png", "'; drop table images; --.jpg"]
    (tmp_path / "in").mkdir()
    for seed, name in enumerate([*names, "clip.MP4", "._UPPER.JPG", ".DS_Store", "Thumbs.db"]):
        (tmp_path / "in" / name).write_bytes(encode_image(create_noise_image(seed)))
    deployment = "../../up'; --"
    invoke_command(workspace, "classify", tmp_path / "in", "--deployment", deployment)
    [reject] = read_command_rows(workspace, "sql", "select source, reason from open_rejects")
    assert (reject["source"].endswith("clip.MP4"), reject["reason"]) == (True, UNREAD_VIDEO_REASON)
    stored_rows = read_command_rows(
        workspace, "sql", "select parse_filename(source) as name from predictions"
    )
    assert sorted(row["name"] for row in stored_rows) == sorted(names)
    assert (
        sum(row["count"] for row in read_command_rows(workspace, "counts", "--deployment", deployment)) == 4
    )
    assert not list(tmp_path.rglob("up*"))


def test_a_reject_is_closed_by_a_retry_after_the_fix(workspace):
    sent_at = datetime(2024, 5, 1, 9, tzinfo=UTC)
    records = [
        ImageRecord("lake", "a.jpg", encode_image(create_noise_image()), sent_at, "cast"),
        ImageRecord("lake", "b.jpg", b"junk"),
    ]
    send_batches(open_writer(workspace), records, classify=reject_every_input)
    assert invoke_command(workspace, "retry").stdout == "1 classified, 1 rejected, 0 already stored.\n"
    query = "select (from open_rejects select list(source)) as open, sample_id, captured_at from predictions"
    assert query_rows(workspace, query) == [{"open": ["b.jpg"], "sample_id": "cast", "captured_at": sent_at}]


def test_a_deployments_clock_applies_to_zoneless_times_and_to_its_days(workspace, tmp_path):
    invoke_command(workspace, "deployments", "set", "ridge", "utc_offset=+10:00")
    (tmp_path / "in").mkdir()
    for number, tags in enumerate(
        [create_exif("2024:03:01 05:00:00"), create_exif("2024:03:01 20:00:00", "+00:00"), create_exif()]
    ):
        (tmp_path / "in" / f"{number}.JPG").write_bytes(encode_image(create_noise_image(), exif=tags))
    invoke_command(workspace, "classify", tmp_path / "in", "--deployment", "ridge")
    times = read_command_rows(workspace, "sql", "select captured_at from predictions order by source")
    assert [row["captured_at"] for row in times] == [
        "2024-02-29T19:00:00+00:00",
        "2024-03-01T20:00:00+00:00",
        None,
    ]
    assert [(row["period"], row["count"]) for row in read_command_rows(workspace, "counts", "--sparse")] == [
        ("2024-03-01", 1),
        ("2024-03-02", 1),
        (None, 1),
    ]


def test_evaluate_scores_the_model_and_writes_a_self_contained_report(
    trained_workspace, simulated_lake, tmp_path
):
    data = shutil.copytree(simulated_lake / "val", tmp_path / "val")
    (data / "<i>$x$").mkdir()
    (data / "<i>$x$" / "new.jpg").write_bytes(encode_image(create_noise_image()))
    scores = json.loads(
        invoke_command(
            trained_workspace, "evaluate", data, "--json", "--report", tmp_path / "report.html"
        ).stdout
    )
    assert scores["images"] == sum(pattern["images"] for pattern in scores["patterns"]) == 61
    assert 0.85 < scores["accuracy"] <= 60 / 61
    assert scores["accuracy_interval"][0] < scores["accuracy"] <= scores["accuracy_interval"][1]
    assert 0.7 < scores["macro_f1"] <= 5 / 6
    assert [member["accuracy"] > 0.6 for member in scores["members"]] == [True] * 3
    page = (tmp_path / "report.html").read_text()
    assert page.count("<img ") == page.count('src="data:image/png') >= 4
    assert "&lt;i&gt;$x$" in page
    assert "<i>" not in page


def test_explain_writes_an_attention_map(trained_workspace, simulated_season):
    with Image.open(
        invoke_command(trained_workspace, "explain", next(iter(simulated_season))).stdout.strip()
    ) as image:
        assert image.height > image.width > 200


def test_a_later_version_is_used_only_once_it_is_promoted(workspace):
    [old_model] = read_command_rows(workspace, "models", "list", "--model", "default")
    newer_path = shutil.move(next(workspace.glob("models/pond/2*")), workspace / "models" / "default")
    assert [
        row["current"] for row in read_command_rows(workspace, "models", "list", "--model", "default")
    ] == [
        True,
        False,
    ]
    invoke_command(workspace, "models", "promote", newer_path.rpartition("/")[2])
    assert [
        row["version"] == old_model["version"]
        for row in read_command_rows(workspace, "models", "list")
        if row["current"]
    ] == [False]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("classify nowhere --deployment a", "no file or directory at nowhere"),
        ("classify {images} --deployment a --model reef", "No model named 'reef'"),
        ("classify {images} --deployment a --model ../x", "a model name is"),
        ("train nowhere", "no directory or file at nowhere"),
        ("train {images} --taxonomy nowhere.csv", "Cannot read nowhere.csv"),
        ("train {splits}", "holds splits, not classes"),
        ("train {images} --recipe best", "no recipe 'best'"),
        ("train {images} --minutes 0", "above 0"),
        ("feed {images} --deployment a --kafka localhost", "HOST:PORT"),
        ("serve --kafka 127.0.0.1:{closed_port}", "broker is running"),
        ("serve --watch nowhere --deployment a", "no directory at"),
        ("serve", "nothing to serve"),
        ("counts --rank tribe", "not a rank"),
        ("demo", "is not empty"),
    ],
)
def test_invalid_input_gets_one_clear_message(
    classified_workspace, simulated_lake, tmp_path, arguments, cause
):
    for split in ("train", "val"):
        (tmp_path / split).symlink_to(simulated_lake / split)
    result = invoke_command(
        classified_workspace,
        *arguments.format(
            images=simulated_lake / "val", splits=tmp_path, closed_port=find_free_port()
        ).split(),
        should_succeed=False,
    )
    [message] = result.stderr.splitlines()
    assert cause in message


def test_a_lost_cache_file_is_rebuilt_and_a_damaged_model_is_named(trained_workspace, simulated_season):
    [model_directory] = trained_workspace.glob("models/pond/2*")
    arguments = ["classify", next(iter(simulated_season)), "--deployment", "a", "--model", "pond"]
    next(trained_workspace.glob(f"cache/compiled/{model_directory.name}/*/member-0.bin")).unlink()
    assert invoke_command(trained_workspace, *arguments).stdout.startswith("1 classified")
    [model_directory] = trained_workspace.glob("models/default/2*")
    arguments = ["classify", next(iter(simulated_season)), "--deployment", "b"]
    (model_directory / "known-classes.safetensors").write_bytes(b"half")
    assert (
        f"{model_directory} is missing or damaged"
        in invoke_command(trained_workspace, *arguments, should_succeed=False).stderr
    )


def test_an_unknown_setting_names_the_file_and_the_setting(tmp_path):
    (tmp_path / "taxastream.toml").write_text("[serving]\nbatch = 3\n")
    assert (
        "taxastream.toml: serving.batch: not a known name"
        in invoke_command(tmp_path, "status", should_succeed=False).stderr
    )


def test_a_table_shows_no_rounding_error(classified_workspace):
    output = invoke_command(
        classified_workspace, "sql", "select 10713.600000000002::double as litres, 1 / 3 as share"
    ).stdout
    assert output.split() == ["litres", "share", "10713.6", "0.3333"]


def test_an_invalid_query_lists_the_tables(classified_workspace):
    assert (
        "The tables are predictions"
        in invoke_command(classified_workspace, "sql", "from nothing", should_succeed=False).stderr
    )
