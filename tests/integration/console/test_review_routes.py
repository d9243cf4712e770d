"""The review queues, labelling and undo, through the console's HTTP API."""

from datetime import datetime

import pytest

from taxastream.analytics.selection import Selection
from taxastream.core.workspace import Workspace
from taxastream.pipeline.deployment_rename import rename_deployment
from taxastream.review.audits import draw_audit
from taxastream.review.cards import MAX_CARDS_PER_REQUEST
from taxastream.review.context import ReviewContext
from taxastream.review.event_queue import read_event_page
from taxastream.review.queues import read_taxon_page
from taxastream.review.uncertainty import select_uncertain_images
from taxastream.storage.keyed_table import Revision
from taxastream.storage.schemas import replace_column
from taxastream_services.tokens import TOKEN_VARIABLE
from tests.support.console import (
    copy_empty_tables,
    read_current_labels,
    read_labels_with_authors,
    start_console_client,
    store_hourly_predictions,
    store_image_labels,
)
from tests.support.tables import append_rows, declare_deployment, open_repository, query_rows


@pytest.fixture
def workspace(workspace, build_cached_fixture):
    return copy_empty_tables(workspace, build_cached_fixture)


@pytest.fixture
def client(workspace, monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    with start_console_client(workspace) as console_client:
        yield console_client


def draw_seeded_audit(workspace, image_count):
    draw_audit(Workspace.open(workspace), Selection(by="all"), image_count, seed=0)


def collect_all_cards(read_page):
    """Follow the cursors of `read_page(cursor)` from None, and return the cards of all pages."""
    page = read_page(None)
    cards = list(page.cards)
    while page.next_cursor:
        page = read_page(page.next_cursor)
        cards += page.cards
    return cards


def test_pending_audit_image_is_hidden_outside_the_audit_queue(workspace, client):
    image_ids = set(store_hourly_predictions(workspace, ["daphnia"] * 12, "trap", instrument="camera"))
    client.post("/api/review/draws", {"deployment": "trap", "images": 4})
    audit_cards = client.fetch_all_cards("audit")
    drawn_ids = {card["image_id"] for card in audit_cards}
    drawn_id = min(drawn_ids)
    all_series = client.get("/api/abundance", deployment="trap").json["series"]
    [taxon_path] = (series["path"] for series in all_series if series["total"])
    queries_by_queue = {
        "doubtful": {},
        "taxon": {"taxon": "daphnia"},
        "events": {"deployment": "trap"},
        "point": {"deployment": "trap", "period": "2024-05-01", "path": taxon_path},
    }

    assert [sorted(card) for card in audit_cards] == [["deployment", "image_id", "labels"]] * 4
    assert client.get("/api/review/audit", line="pond").json["cards"] == []
    for queue_name, query in queries_by_queue.items():
        assert set(client.fetch_queue_image_ids(queue_name, **query)) == image_ids - drawn_ids
        assert "only there" in client.submit_labels(queue_name, {drawn_id: ["dirt"]}).error_message
    assert client.get(f"/api/images/{drawn_id}/attention").status == 403
    assert client.submit_labels("audit", {min(image_ids - drawn_ids): ["dirt"]}).status == 400

    client.submit_labels("audit", {drawn_id: ["dirt"]})

    assert set(client.fetch_queue_image_ids("audit")) == drawn_ids - {drawn_id}
    label_rows = query_rows(workspace, "SELECT label, draw NOT NULL AS is_audit_answer FROM labels")
    assert label_rows == [{"label": "dirt", "is_audit_answer": True}]


def test_uncertain_queue_pages_through_the_library_selection(workspace, client):
    image_ids = store_hourly_predictions(workspace, ["dirt", "dirt", "cyclops"] * 200)
    draw_seeded_audit(workspace, 20)
    store_image_labels(workspace, image_ids[1], "dirt")

    expected_ids = select_uncertain_images(Workspace.open(workspace), "default", MAX_CARDS_PER_REQUEST)

    assert len(expected_ids) == MAX_CARDS_PER_REQUEST
    assert client.fetch_queue_image_ids("doubtful") == expected_ids


def test_taxon_queue_lists_each_image_once_by_human_label_or_any_box(workspace, client):
    image_ids = store_hourly_predictions(workspace, ["cyclops", "dirt"] * 70, boxes_id="b")
    box = {"detection_id": "1", "image_id": image_ids[3], "boxes_id": "b", "label": "cyclops"}
    append_rows(workspace, "detections", [box])
    client.submit_labels("taxon", {image_ids[0]: ["dirt"], image_ids[1]: ["cyclops"]})
    expected_ids = sorted([image_ids[1], image_ids[3], *image_ids[2::2]])
    context = ReviewContext(Workspace.open(workspace), "default")

    cards = client.fetch_all_cards("taxon", taxon="cyclops")
    cards_of_small_scans = collect_all_cards(
        lambda cursor: read_taxon_page(
            context, "default", "cyclops", None, cursor or "", first_scan_image_count=10
        )
    )

    assert [card["image_id"] for card in cards] == expected_ids
    assert cards[2]["guess"] == ["dirt", "cyclops"]
    assert [card.image_id for card in cards_of_small_scans] == expected_ids


def test_event_queue_lists_each_event_once(workspace, client):
    image_ids = store_hourly_predictions(workspace, ["cyclops"] * 170, "trap", instrument="camera")
    declare_deployment(workspace, "trap", utc_offset="-05:00")
    context = ReviewContext(Workspace.open(workspace), "default")

    def read_page_of_small_window(cursor):
        until = cursor and datetime.fromisoformat(cursor)
        return read_event_page(context, "default", "trap", until, window_frame_count=130)

    assert client.fetch_queue_image_ids("events", deployment="trap") == image_ids[::-1]
    assert [card.cover.image_id for card in collect_all_cards(read_page_of_small_window)] == image_ids[::-1]


def test_undo_restores_earlier_labels_except_over_a_later_one(workspace, client):
    image_ids = store_hourly_predictions(workspace, ["dirt"] * 3)
    prelabelled_id, _, relabelled_id = image_ids
    store_image_labels(workspace, prelabelled_id, "fox", "hare")
    change_id = client.submit_labels("taxon", {image_id: ["cyclops"] for image_id in image_ids}).json[
        "change"
    ]
    client.submit_labels("taxon", {relabelled_id: ["daphnia"]})

    undo_result = client.post(f"/api/labels/{change_id}/undo", {}).json

    assert (undo_result["restored"], undo_result["conflicts"]) == (2, [relabelled_id])
    assert read_current_labels(workspace) == {prelabelled_id: ["fox", "hare"], relabelled_id: ["daphnia"]}


def test_equal_label_of_a_colleague_survives_undo_and_a_request_without_versions(workspace, client):
    [image_id] = store_hourly_predictions(workspace, ["dirt"])
    change_id = client.submit_labels("taxon", {image_id: ["cyclops"]}).json["change"]
    store_image_labels(workspace, image_id, "cyclops", author="Ann")

    assert client.post(f"/api/labels/{change_id}/undo", {}).json["kept"] == 1
    assert client.submit_labels("taxon", {image_id: ["dirt"]}).json["conflicts"] == [image_id]
    assert read_labels_with_authors(workspace) == {image_id: ("cyclops", "Ann")}


def test_labels_and_new_taxa_are_validated_against_the_model(workspace, client):
    [image_id] = store_hourly_predictions(workspace, ["dirt"])
    existing_taxon = {"line": "default", "label": "DIRT"}
    taxon_above_parent = {"line": "default", "label": "new", "parent": "daphnia", "rank": "family"}

    assert "no taxon 'flea'" in client.submit_labels("doubtful", {image_id: ["flea"]}).error_message
    assert "not in this queue" in client.submit_labels("doubtful", {image_id: ["flea"]}, "pond").error_message
    assert "not in this queue" in client.submit_labels("doubtful", {"nothing": ["dirt"]}).error_message
    assert "already exists" in client.post("/api/taxa", existing_taxon).error_message
    assert "not below its parent" in client.post("/api/taxa", taxon_above_parent).error_message
    assert read_current_labels(workspace) == {}


def test_imported_label_is_offered_only_for_the_model_of_its_deployment(workspace, client):
    first_id, second_id = store_hourly_predictions(workspace, ["dirt"] * 2)
    store_image_labels(workspace, first_id, "fox")

    client.submit_labels("doubtful", {second_id: ["fox"]})

    assert read_current_labels(workspace) == {first_id: ["fox"], second_id: ["fox"]}
    pond_labels = [option["label"] for option in client.get("/api/taxa", line="pond").json]
    assert pond_labels == ["flea", "speck", "unidentified"]


def test_audit_image_has_no_person_status_and_an_unstored_frame_cannot_be_cleared(workspace, client):
    image_ids = store_hourly_predictions(workspace, ["human"] * 2, "trap", instrument="camera")
    draw_seeded_audit(workspace, 1)
    [undrawn_id] = set(image_ids) - set(client.fetch_queue_image_ids("audit"))

    assert client.post("/api/people/statuses", {"image_ids": image_ids}).json == {undrawn_id: "person"}
    clearance = client.post("/api/people/clearances", {"image_id": undrawn_id, "by": "Ann"})
    assert "not stored" in clearance.error_message


def test_pending_audit_image_is_no_alert_evidence_and_cannot_be_cleared(workspace, client):
    image_ids = store_hourly_predictions(workspace, ["human"] * 2, "trap", instrument="camera")
    append_rows(workspace, "alerts", [{"alert_id": "1", "deployment": "trap", "evidence": image_ids}])
    draw_seeded_audit(workspace, 1)
    [drawn_id] = client.fetch_queue_image_ids("audit")

    [alert] = client.get("/api/overview").json["alerts"]
    clearance = client.post("/api/people/clearances", {"image_id": drawn_id, "by": "Ann"})

    assert set(alert["evidence"]) == set(image_ids) - {drawn_id}
    assert "pending in the random audit" in clearance.error_message


def test_pending_audit_images_follow_a_renamed_deployment(workspace, client):
    drawn_ids = store_hourly_predictions(workspace, ["dirt"] * 2, "laek")
    draw_seeded_audit(workspace, 2)
    [labelled_id] = store_hourly_predictions(workspace, ["dirt"], "laek")
    store_image_labels(workspace, labelled_id, "fox", author="Ann")
    rename_deployment(Workspace.open(workspace), "laek", "lake")
    # Version 0.1.0 left the old name in `audits`, and another camera may have taken that name since.
    open_repository(workspace, "audits").revise_rows(
        "true", lambda rows: Revision(replace_column(rows, "deployment", "laek"))
    )
    store_hourly_predictions(workspace, ["dirt"], "laek")

    assert sorted(client.fetch_queue_image_ids("audit", deployment="lake")) == drawn_ids
    assert client.fetch_queue_image_ids("audit", deployment="laek") == []
    assert client.submit_labels("audit", {drawn_ids[0]: ["fox"]}).json["stored"] == 1
    assert client.fetch_queue_image_ids("audit") == drawn_ids[1:]
