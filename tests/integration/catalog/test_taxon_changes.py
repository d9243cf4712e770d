"""Renames, merges and undos, through the commands and the real tables."""

from datetime import UTC, datetime

import pytest

from taxastream.catalog.taxon_changes import merge_taxa
from taxastream.core.workspace import Workspace
from taxastream.domain.records import PersonLabel
from taxastream.review.audits import draw_audit
from taxastream.review.label_store import store_labels
from taxastream.survey import Selection, Survey
from tests.support.commands import invoke_command, read_command_rows
from tests.support.tables import query_rows, store_predictions

NOON = "2024-05-01T12:00"


def store_images(workspace, labels, **columns):
    return store_predictions(workspace, "lake", [(NOON, label) for label in labels], **columns)


def store_label(workspace, image_id, label):
    store_labels(Workspace.open(workspace), {image_id: [PersonLabel(label)]}, "import")


def read_counts(workspace, **selection_fields):
    rows = Survey(workspace).counts(Selection(by="all", **selection_fields), sparse=True).to_pylist()
    return {row["taxon"]: row["count"] for row in rows}


def read_column(workspace, query):
    return sorted(value for row in query_rows(workspace, query) for value in row.values())


def test_rename_applies_to_queries_and_later_rows_and_undo_reverts_them_all(workspace):
    scores = {"taxon": "daphnia", "top_labels": ["daphnia", "dirt"]}
    image_ids = store_images(workspace, ["daphnia", "cyclops", "cyclops", "cyclops"], **scores)
    store_label(workspace, image_ids[1], "Daphnia sp.")
    renamed_at = datetime.now(UTC)

    result = invoke_command(workspace, "taxa", "rename", "DAPHNIA", "o'Brien's flea")
    store_images(workspace, ["daphnia"], **scores)
    store_label(workspace, image_ids[2], "O'brien's_flea")

    assert "Animalia > Arthropoda" in result.stdout
    assert read_counts(workspace) == {"o'Brien's flea": 4, "cyclops": 1}
    assert read_counts(workspace, as_of=renamed_at) == {"daphnia": 2, "cyclops": 2}
    assert read_column(workspace, "select label from current_labels") == ["o'Brien's flea"] * 2
    assert query_rows(
        workspace, "select distinct label, taxon, top_labels from predictions where label > 'd'"
    ) == [{"label": "o'Brien's flea", "taxon": "o'Brien's flea", "top_labels": ["o'Brien's flea", "dirt"]}]
    listed_labels = {row["label"] for row in read_command_rows(workspace, "taxa", "list")}
    assert listed_labels & {"daphnia", "o'Brien's flea"} == {"o'Brien's flea"}

    invoke_command(workspace, "taxa", "undo")

    assert read_counts(workspace) == {"daphnia": 4, "cyclops": 1}
    assert read_column(workspace, "select label from labels") == ["Daphnia sp.", "daphnia"]
    [row] = read_command_rows(workspace, "taxa", "history")
    assert (row["change"], row["old"], row["new"]) == (1, "daphnia", "o'Brien's flea")
    assert row["undone_at"]


def test_merged_estimate_equals_that_of_the_common_rank(workspace):
    root = workspace
    workspace = Workspace.open(root)
    store_images(root, ["daphnia"] * 150 + ["cyclops"] * 20 + ["dirt"] * 60)
    draw_audit(workspace, Selection(by="all"), 90, seed=0)
    drawn_rows = query_rows(root, "select image_id, predicted from audits order by predicted, image_id")
    answers = {
        row["image_id"]: [PersonLabel(row["predicted"] if index % 4 else "cyclops")]
        for index, row in enumerate(drawn_rows)
    }
    store_labels(workspace, answers, "import")
    survey = Survey(workspace)
    [expected] = [
        row
        for row in survey.counts(Selection(by="all", rank="phylum")).to_pylist()
        if row["taxon"] == "Arthropoda"
    ]

    merge_taxa(workspace, ["daphnia", "cyclops"], "grazers")

    [merged] = [row for row in survey.counts(Selection(by="all")).to_pylist() if row["taxon"] == "grazers"]
    assert merged["corrected_count"] > merged["count"]
    for column in ("count", "corrected_count", "count_low", "count_high"):
        assert merged[column] == pytest.approx(expected[column], rel=0.02)
    assert read_column(root, "select distinct predicted from audits") == ["dirt", "grazers"]
