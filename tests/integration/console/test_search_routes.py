"""Reviewing with no model, with a single one, and by embedding, through the console's HTTP API."""

import shutil

import pytest

from taxastream.analytics.selection import Selection
from taxastream.catalog.taxa import load_workspace_resolver
from taxastream.catalog.taxon_changes import merge_taxa
from taxastream.core.workspace import Workspace
from taxastream.review.audits import draw_audit
from taxastream.review.cards import MAX_CARDS_PER_REQUEST
from taxastream_services.tokens import TOKEN_VARIABLE
from tests.support.console import (
    UNCLASSIFIED_COLUMNS,
    copy_empty_tables,
    read_current_labels,
    start_console_client,
    store_image_labels,
    store_organism_images,
)
from tests.support.tables import query_rows

pytestmark = pytest.mark.usefixtures("fake_backbone", "fake_backend")


@pytest.fixture
def client(workspace, build_cached_fixture, monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    with start_console_client(copy_empty_tables(workspace, build_cached_fixture)) as console_client:
        yield console_client


def search_image_ids(client, search_name, **body):
    """Return the ids of all groups, in order."""
    response = client.run_search(search_name, **body)
    assert response.status == 200, response.error_message
    return [image_id for group in response.json["groups"] for image_id in group]


def test_workspace_with_no_model_is_clustered_named_and_grown(workspace, client):
    shutil.rmtree(workspace / "models")
    image_ids = store_organism_images(workspace, ["daphnia", "asterionella"] * 7, **UNCLASSIFIED_COLUMNS)
    daphnia_ids = image_ids[::2]

    assert client.get("/api/choices").json["lines_without_model"] == ["default"]
    assert client.get("/api/overview").json["deployments"][0]["backlog"] == 14
    assert [option["label"] for option in client.get("/api/taxa", line="default").json] == ["unidentified"]
    assert sorted(search_image_ids(client, "clusters")) == image_ids
    parts = client.run_search("split", image_ids=image_ids).json["groups"]
    assert sorted(map(sorted, parts)) == [daphnia_ids, image_ids[1::2]]
    [card] = client.post("/api/review/cards", {"image_ids": image_ids[:1]}).json["cards"]
    assert (card["label"], card["guess"], card["labels"]) == (None, [], [])

    for label in ("flea", "detritus"):
        client.post("/api/taxa", {"line": "default", "label": label})
    client.submit_labels("clusters", {image_id: ["flea"] for image_id in daphnia_ids[:3]})

    assert read_current_labels(workspace) == {image_id: ["flea"] for image_id in daphnia_ids[:3]}
    assert client.fetch_queue_image_ids("taxon", taxon="flea") == daphnia_ids[:3]
    assert sorted(search_image_ids(client, "growth", label="flea")[:4]) == daphnia_ids[3:]
    assert set(search_image_ids(client, "suggested")) == set(image_ids) - set(daphnia_ids[:3])
    assert sorted(search_image_ids(client, "similar", image_id=image_ids[0])[:6]) == daphnia_ids[1:]
    resolver = load_workspace_resolver(Workspace.open(workspace))
    assert resolver.resolve_label(None, "detritus").kind == "non-living"

    assert "needs a model" in client.run_search("clusters", scope="novel").error_message
    assert "Label at least one" in client.run_search("growth", label="detritus").error_message
    assert "at least 2" in client.run_search("split", image_ids=image_ids[:1]).error_message
    assert "No model named 'sea'" in client.run_search("clusters", line="sea").error_message
    assert "reserved" in client.post("/api/taxa", {"line": "default", "label": "Unclassified"}).error_message
    too_many_labels = {f"id{index}": ["flea"] for index in range(MAX_CARDS_PER_REQUEST + 1)}
    assert "one page at a time" in client.submit_labels("clusters", too_many_labels).error_message


def test_drawn_images_are_in_no_search_and_get_no_label_from_one(workspace, client):
    image_ids = store_organism_images(workspace, ["daphnia"] * 12, novelty=0.99)
    draw_audit(Workspace.open(workspace), Selection(by="all"), 4, seed=0)
    drawn_ids = client.fetch_queue_image_ids("audit")
    answered_id, pending_id, *_ = drawn_ids
    client.submit_labels("audit", {answered_id: ["daphnia"]})
    undrawn_ids = sorted(set(image_ids) - set(drawn_ids))
    searches = [
        ("clusters", {}),
        ("clusters", {"scope": "novel"}),
        ("clusters", {"scope": "class", "taxon": "daphnia"}),
        ("split", {"image_ids": image_ids}),
        ("growth", {"label": "daphnia"}),
        ("similar", {"image_id": answered_id}),
        ("suggested", {}),
    ]

    for search_name, body in searches:
        assert sorted(search_image_ids(client, search_name, **body)) == undrawn_ids, (search_name, body)
    cards = client.post("/api/review/cards", {"image_ids": image_ids}).json["cards"]
    assert [card["image_id"] for card in cards] == undrawn_ids
    assert "pending in the random audit" in client.run_search("similar", image_id=pending_id).error_message
    for queue_name, image_id in (("clusters", answered_id), ("similar", pending_id)):
        labels_by_image = {undrawn_ids[1]: ["dirt"], image_id: ["dirt"]}
        assert "in the random audit" in client.submit_labels(queue_name, labels_by_image).error_message

    client.submit_labels("clusters", {undrawn_ids[0]: ["dirt"]})

    query = "SELECT origin, draw NOT NULL AS is_sampled FROM labels ORDER BY origin"
    assert query_rows(workspace, query) == [
        {"origin": "console: audit", "is_sampled": True},
        {"origin": "console: clusters", "is_sampled": False},
    ]


def test_novel_pool_uses_novelty_or_else_the_lowest_confidence(workspace, client):
    unscored_ids = store_organism_images(workspace, ["daphnia"] * 15, deployment="pool", agreement=None)
    store_organism_images(workspace, ["daphnia"] * 3, novelty=0.5)
    labelled_id, *novel_ids = store_organism_images(workspace, ["cyclops"] * 3, novelty=0.97)
    store_image_labels(workspace, labelled_id, "cyclops")

    fallback = client.run_search("clusters", scope="novel", deployment="pool").json

    assert sorted(search_image_ids(client, "clusters", scope="novel", deployment="lake")) == novel_ids
    assert sorted(image_id for group in fallback["groups"] for image_id in group) == unscored_ids[:2]
    assert "no novelty score" in fallback["notice"]
    assert client.fetch_queue_image_ids("doubtful", deployment="pool") == unscored_ids


def test_merged_class_is_shown_and_split_under_its_current_name(workspace, client):
    scores = {"top_labels": ["dirt", "daphnia", "cyclops"], "top_probabilities": [0.4, 0.3, 0.2]}
    image_ids = store_organism_images(workspace, ["daphnia", "cyclops", "dirt"] * 2, **scores)
    store_image_labels(workspace, image_ids[2], "Cyclops")
    store_image_labels(workspace, image_ids[3], "dirt")
    merge_taxa(Workspace.open(workspace), ["daphnia", "cyclops"], "crustacean")
    expected_ids = [image_ids[index] for index in (0, 1, 2, 4)]

    cards = client.fetch_all_cards("taxon", taxon="crustacean")
    offered_labels = [option["label"] for option in client.get("/api/taxa", line="default").json]

    assert [card["image_id"] for card in cards] == expected_ids
    assert (cards[1]["guess"], cards[2]["labels"]) == (["crustacean"], ["crustacean"])
    assert (cards[0]["top_labels"], cards[0]["top_probabilities"]) == (["crustacean", "dirt"], [0.5, 0.4])
    assert offered_labels.count("crustacean") == 1
    assert {"daphnia", "cyclops"}.isdisjoint(offered_labels)
    assert sorted(search_image_ids(client, "clusters", scope="class", taxon="crustacean")) == expected_ids
    grown_ids = search_image_ids(client, "growth", scope="class", taxon="crustacean", label="dirt")
    assert sorted(grown_ids) == expected_ids
    assert "is now 'crustacean'" in client.submit_labels("taxon", {image_ids[0]: ["daphnia"]}).error_message
    assert "former name" in client.post("/api/taxa", {"line": "default", "label": "daphnia"}).error_message
