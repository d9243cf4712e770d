"""The console in Chromium, used as a person would."""

import json
import shutil
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from infra.harness.processes import wait_until
from infra.simulated_files import encode_image
from taxastream.analytics.selection import Selection
from taxastream.core.workspace import Workspace
from taxastream.models.registry import ModelRegistry
from taxastream.review.audits import draw_audit, read_pending_audit_sheet
from taxastream.sources.simulator import draw_organism
from taxastream_services.console.server import run_console
from taxastream_services.tokens import TOKEN_VARIABLE
from tests.support.console import (
    REVIEWER,
    START_TIME,
    UNCLASSIFIED_COLUMNS,
    copy_empty_tables,
    read_current_labels,
    read_labels_with_authors,
    store_image_labels,
    store_organism_images,
)
from tests.support.environment import skip_or_fail
from tests.support.tables import append_rows, declare_deployment, query_rows, store_predictions

CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP_PAYLOAD = '<img src=x onerror="document.title=1"><b id=injected>&amp;'
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium_path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium_path:
        skip_or_fail("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path, args=CHROMIUM_ARGUMENTS)


@pytest.fixture(autouse=True)
def unset_token_variable(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)


@pytest.fixture
def workspace(workspace, build_cached_fixture):
    return copy_empty_tables(workspace, build_cached_fixture)


@pytest.fixture
def page(browser, workspace):
    with open_console_page(browser, workspace) as console_page:
        yield console_page


def serve_workspace(workspace):
    return run_console(Workspace.open(workspace), "127.0.0.1:0", "default")


@contextmanager
def open_console_page(browser, workspace):
    """Yield a signed-in page. Fail if it requests another origin, violates its own policy, or throws."""
    violations = []
    with serve_workspace(workspace) as startup_url:
        base_url = startup_url.partition("/?")[0]

        def record_foreign_request(request):
            if not request.url.startswith(f"{base_url}/"):
                violations.append(request.url)

        def record_policy_violation(message):
            if "Content Security Policy" in message.text:
                violations.append(message.text)

        with browser.new_context(base_url=base_url, viewport={"width": 1400, "height": 900}) as context:
            context.on("request", record_foreign_request)
            context.request.get(startup_url)
            page = context.new_page()
            page.on("pageerror", lambda error: violations.append(str(error)))
            page.on("console", record_policy_violation)
            yield page
    assert violations == []


def store_images(workspace, times_and_labels, deployment="lake", **shared_columns):
    """Store a prediction and an image for each item, with rising confidence. Return their ids."""
    predictions = [
        (time, label, {"confidence": 0.9 + index / 1000})
        for index, (time, label) in enumerate(times_and_labels)
    ]
    vote_columns = {"member_labels": ["dirt", "cyclops"], "top_labels": ["dirt"], "top_probabilities": [0.9]}
    image_ids = store_predictions(workspace, deployment, predictions, **vote_columns, **shared_columns)
    image_bytes = encode_image(draw_organism("dirt", np.random.default_rng(0)))
    append_rows(workspace, "images", [{"image_id": image_id, "bytes": image_bytes} for image_id in image_ids])
    return image_ids


def store_dirt_images(workspace, image_count):
    return store_images(
        workspace, [(START_TIME + timedelta(minutes=index), "dirt") for index in range(image_count)]
    )


def open_review_page(page, query=""):
    page.goto(f"/#/review?{query}")
    page.get_by_label("Your name").fill(REVIEWER)
    page.keyboard.press("Enter")
    page.get_by_role("navigation", name="Queues").wait_for()


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def choose_label_by_search(page, search_text):
    page.keyboard.press("/")
    page.get_by_label("Search taxa").fill(search_text)
    page.keyboard.press("Enter")


def wait_for_stored_labels(workspace, expected_labels):
    """Wait until `expected_labels` holds. It has each image's labels, joined by "+", by image id."""
    expected_lists = {image_id: labels.split("+") for image_id, labels in expected_labels.items()}
    wait_until(lambda: read_current_labels(workspace) == expected_lists, timeout_s=30, interval_s=0.2)


def test_page_is_relabelled_accepted_and_undone_from_the_keyboard(workspace, page):
    image_ids = store_dirt_images(workspace, 30)
    open_review_page(page)
    expect(page.locator(".card").first.locator(".vote.dissenting")).to_have_attribute("title", "cyclops")

    press_keys(page, "a", "Space", "ArrowRight", "Space")
    choose_label_by_search(page, "cycl")
    expect(page.locator(".card.labelled")).to_have_count(3)
    press_keys(page, "Shift+A")
    expect(page.locator(".card")).to_have_count(6)
    first_labels = {image_ids[0]: "dirt", image_ids[1]: "cyclops", image_ids[2]: "cyclops"}
    wait_for_stored_labels(workspace, dict.fromkeys(image_ids[:24], "dirt") | first_labels)

    press_keys(page, "u")
    expect(page.locator(".card.labelled")).to_have_count(3)
    wait_for_stored_labels(workspace, first_labels)
    press_keys(page, "u")
    expect(page.locator(".card.labelled")).to_have_count(1)
    wait_for_stored_labels(workspace, {image_ids[0]: "dirt"})
    assert query_rows(workspace, "SELECT DISTINCT labelled_by FROM labels") == [{"labelled_by": REVIEWER}]


def test_attention_maps_replace_the_thumbnails(trained_workspace, browser):
    store_dirt_images(trained_workspace, 1)
    with open_console_page(browser, trained_workspace) as page:
        open_review_page(page)

        press_keys(page, "m")

        expect(page.locator(".card img")).to_have_js_property("naturalWidth", 256)


def test_audit_is_drawn_and_answered_blind_with_a_new_taxon(workspace, page):
    store_dirt_images(workspace, 10)
    open_review_page(page, "queue=audit")
    page.get_by_role("button", name="Draw an audit").click()
    page.get_by_label("Images", exact=True).fill("3")
    press_keys(page, "Enter")
    expect(page.locator(".card")).to_have_count(3)
    first_id = page.locator(".card").first.get_attribute("data-id")
    expect(page.locator(".review-layout")).not_to_contain_text("dirt")
    expect(page.get_by_role("toolbar")).not_to_contain_text("Accept")

    press_keys(page, "a", "Shift+A")
    choose_label_by_search(page, "Bosmina")
    page.get_by_label("Parent").fill("Anomopoda")
    page.get_by_label("Its own rank").select_option("genus")
    page.get_by_role("button", name="Add and label").click()

    expect(page.locator(".card.labelled")).to_have_text("Bosmina")
    wait_for_stored_labels(workspace, {first_id: "Bosmina"})
    taxon_rows = query_rows(workspace, "SELECT phylum, family, genus FROM taxa")
    assert taxon_rows == [{"phylum": "Arthropoda", "family": None, "genus": "Bosmina"}]


def test_whole_event_is_labelled_and_keeps_its_second_species(workspace, page):
    event_frames = [(START_TIME + timedelta(seconds=index), "cyclops") for index in range(3)]
    earlier_frame = (START_TIME - timedelta(days=1), "cyclops")
    image_ids = store_images(workspace, [*event_frames, earlier_frame], "trap", instrument="camera")
    store_image_labels(workspace, image_ids[1], "cyclops", "daphnia")
    open_review_page(page, "queue=events")
    expect(page.locator(".card")).to_have_count(3)

    page.locator(".card", has_text="3 frames").click()
    choose_label_by_search(page, "frag")

    expect(page.locator("#toast")).to_have_text("Stored 1 event.")
    expected_labels = {
        image_ids[0]: "fragilaria",
        image_ids[1]: "daphnia+fragilaria",
        image_ids[2]: "fragilaria",
    }
    wait_for_stored_labels(workspace, expected_labels)


def test_unseen_frames_get_inferred_labels_and_one_frame_is_cleared_explicitly(workspace, page):
    frames = [(START_TIME + timedelta(seconds=index), "cyclops") for index in range(40)]
    person_boxes = [{"kind": "person", "score": 0.9}]
    image_ids = store_images(workspace, frames, "trap", instrument="camera", other_boxes=person_boxes)
    open_review_page(page, "queue=events")
    expect(page.locator(".person-badge")).to_have_text("Person")
    image_urls = page.locator(".review-layout img").evaluate_all("images => images.map((image) => image.src)")
    visible_ids = {url.rpartition("/")[2] for url in image_urls}

    choose_label_by_search(page, "daph")

    expect(page.locator(".card.labelled")).to_have_count(1)
    label_rows = query_rows(workspace, "FROM current_labels")
    assert (len(label_rows), len(visible_ids)) == (40, 16)
    assert {row["image_id"] for row in label_rows if not row["is_inferred"]} == visible_ids

    page.get_by_role("button", name="Check for people").click()
    page.get_by_role("button", name="No person here").dblclick()
    expect(page.locator("dialog")).to_contain_text("Cleared.")
    press_keys(page, "Escape")

    expect(page.locator(".detail-panel")).to_contain_text("39 frames withheld")
    query = "SELECT DISTINCT image_id, screened_by FROM screenings WHERE result = 'cleared'"
    assert query_rows(workspace, query) == [{"image_id": image_ids[0], "screened_by": REVIEWER}]


def test_conflict_is_shown_and_undo_restores_the_label_of_the_colleague(workspace, page):
    image_id, _ = store_dirt_images(workspace, 2)
    open_review_page(page)
    store_image_labels(workspace, image_id, "daphnia", author="Ann")
    held_routes = []
    page.route("**/api/labels", lambda route: held_routes.append(route), times=1)

    # The second label is given before the conflict of the first can be seen.
    choose_label_by_search(page, "cycl")
    press_keys(page, "ArrowLeft")
    choose_label_by_search(page, "frag")
    expect(page.locator(".card .name").first).to_have_text("fragilaria")
    held_routes[0].continue_()

    expect(page.locator(".card.labelled .name")).to_have_text("daphnia")
    expect(page.get_by_role("alert")).to_contain_text("Not stored: Ann has labelled it daphnia")
    assert read_labels_with_authors(workspace) == {image_id: ("daphnia", "Ann")}

    page.get_by_role("button", name="Show").click()
    choose_label_by_search(page, "cycl")
    expect(page.locator(".card.labelled .name")).to_have_text("cyclops")
    expect(page.get_by_role("alert")).to_be_hidden()
    press_keys(page, "u")
    expect(page.locator(".detail-panel")).to_contain_text("Labelled by Ann")
    assert read_labels_with_authors(workspace) == {image_id: ("daphnia", "Ann")}


def test_undoing_a_changed_audit_answer_restores_the_first_answer(workspace, page):
    [image_id] = store_dirt_images(workspace, 1)
    opened_workspace = Workspace.open(workspace)
    store_image_labels(workspace, image_id, "fragilaria", author="Ann")
    draw_audit(opened_workspace, Selection(by="all"), 1, seed=0)
    open_review_page(page, "queue=audit")
    choose_label_by_search(page, "cycl")
    expect(page.locator("#toast")).to_have_text("That was the last page.")
    choose_label_by_search(page, "daph")
    expect(page.locator(".card.labelled .name")).to_have_text("daphnia")

    press_keys(page, "u")

    expect(page.locator("#toast")).to_have_text("Undone.")
    expect(page.locator(".card.labelled .name")).to_have_text("cyclops")
    wait_for_stored_labels(workspace, {image_id: "cyclops"})
    assert len(read_pending_audit_sheet(opened_workspace)) == 0

    press_keys(page, "u")
    expect(page.locator(".card .name")).to_have_text("No label yet")
    assert len(read_pending_audit_sheet(opened_workspace)) == 1


def test_failed_saves_are_not_shown_as_stored(workspace, page):
    first_id, second_id = store_dirt_images(workspace, 2)
    open_review_page(page)
    held_routes = []

    def hold_first_request_and_abort_others(route):
        if held_routes:
            route.abort()
        else:
            held_routes.append(route)

    page.route("**/api/labels", hold_first_request_and_abort_others)
    choose_label_by_search(page, "cycl")
    press_keys(page, "ArrowLeft")
    choose_label_by_search(page, "frag")
    expect(page.locator(".card").first).to_contain_text("Saving…")
    expect(page.locator(".card.labelled")).to_have_count(0)

    held_routes[0].abort()

    expect(page.locator(".card .name")).to_have_text(["dirt", "dirt"])
    page.unroute("**/api/labels")
    press_keys(page, "a")
    expect(page.locator("#toast")).to_have_text("Stored 1 image.")
    expect(page.get_by_role("alert")).to_contain_text("1 image to check. Not stored.")
    expect(page.locator(f'.card[data-id="{first_id}"]')).not_to_contain_class("labelled")
    wait_for_stored_labels(workspace, {second_id: "dirt"})


def test_typing_in_the_taxon_select_stores_nothing(workspace, page):
    store_images(workspace, [(START_TIME, "daphnia"), (START_TIME, "cyclops")])
    open_review_page(page, "queue=taxon&taxon=cyclops")
    page.get_by_label("Taxon").focus()

    page.keyboard.type("dap")
    expect(page.locator(".card .name")).to_have_text("daphnia")
    expect(page.get_by_label("Taxon")).to_be_focused()
    page.keyboard.type("a1")

    expect(page.locator(".card")).not_to_contain_text("Saving…")
    assert query_rows(workspace, "FROM labels") == []


def test_chart_shows_a_gap_and_the_images_behind_a_clicked_point(workspace, page):
    days_and_labels = [(1, "daphnia"), (3, "daphnia"), (3, "daphnia"), (3, "dirt")]
    times_and_labels = [(datetime(2024, 5, day, 12), label) for day, label in days_and_labels]
    image_ids = store_images(workspace, times_and_labels, instrument="spc")
    declare_deployment(
        workspace,
        "lake",
        ml_per_frame="1",
        frames_per_s="1",
        start="2024-05-01",
        end="2024-05-03T23:00",
        outages="2024-05-02T00:00/2024-05-03T00:00",
    )
    page.goto("/#/abundance")
    chart = page.get_by_role("region", name="daphnia")
    expect(chart).to_contain_text("images per litre")
    expect(chart.locator(".gap")).to_have_count(1)

    chart.locator("svg").click(position={"x": 560, "y": 80})

    expect(page.locator("dialog .card")).to_have_count(2)
    assert {card.get_attribute("data-id") for card in page.locator("dialog .card").all()} == set(
        image_ids[1:3]
    )
    press_keys(page, "Escape")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    assert "lake,2024-05-03,daphnia,genus,organism,2," in Path(download.value.path()).read_text()


def copy_model_as_version(model, new_version):
    manifest_path = shutil.copytree(model.path, model.path.with_name(new_version)) / "manifest.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"version": new_version}))


def test_version_is_promoted_and_rolled_back_and_its_report_runs_no_script(workspace, page):
    registry = ModelRegistry(Workspace.open(workspace))
    champion = registry.get_current_model("default")
    challenger_version = "20990101-000000-beef"
    copy_model_as_version(champion, challenger_version)
    decision = {"decision_id": "1", "line": "default", "challenger": challenger_version}
    append_rows(workspace, "decisions", [decision | {"passed": False, "reason": "no gain"}])
    (workspace / "reports").mkdir()
    report_html = "<p>safe<script>document.write(' ran')</script>"
    (workspace / "reports" / f"{challenger_version}-test.html").write_text(report_html)
    page.goto("/#/models")

    for action, expected_version in (("Promote", challenger_version), ("Roll back", champion.version)):
        page.get_by_role("button", name=action).click()
        has_rejection_notice = "rejected it: no gain" in page.locator("dialog").inner_text()
        assert has_rejection_notice == (action == "Promote")
        page.locator("dialog").get_by_role("button", name=action).click()
        expect(page.get_by_role("row").filter(has_text=expected_version).first).to_contain_text("current")
        assert registry.get_current_version("default") == expected_version

    with page.expect_popup() as report_popup:
        page.get_by_role("link", name="test", exact=True).click()
    expect(report_popup.value.locator("body")).to_have_text("safe", use_inner_text=True)


def test_markup_in_labels_and_names_is_shown_as_text_on_every_page(workspace, page):
    image_ids = store_images(workspace, [(START_TIME, MARKUP_PAYLOAD)], MARKUP_PAYLOAD, source=MARKUP_PAYLOAD)
    alert_columns = {"deployment": MARKUP_PAYLOAD, "raised_at": datetime.now(UTC), "evidence": image_ids}
    open_alert = alert_columns | {"alert_id": "1", "message": MARKUP_PAYLOAD}
    cleared_alert = alert_columns | {"alert_id": "2", "message": "over", "cleared_at": datetime.now(UTC)}
    append_rows(workspace, "alerts", [open_alert, cleared_alert])

    open_review_page(page)
    expect(page.locator(".card .name")).to_have_text(MARKUP_PAYLOAD)
    press_keys(page, "a")
    expect(page.locator("#toast")).to_contain_text("no taxon")
    expect(page.locator(".card.labelled")).to_have_count(0)
    for page_name, selector in (("Overview", ".alert strong"), ("Abundance", ".chart h2 >> nth=0")):
        page.get_by_role("navigation", name="Pages").get_by_role("link", name=page_name).click()
        expect(page.locator(selector)).to_have_text(MARKUP_PAYLOAD)
        assert page.locator("#injected").count() == 0


@pytest.mark.usefixtures("fake_backend")
def test_api_page_classifies_a_file(page):
    image_bytes = encode_image(draw_organism("daphnia", np.random.default_rng(0)))
    page.goto("/docs")

    page.get_by_label("Image").set_input_files(
        {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": image_bytes}
    )
    page.get_by_role("button", name="Classify").click()

    expect(page.locator(".response")).to_contain_text('"label": "daphnia"')


def test_sign_in_form_rejects_a_wrong_token_and_then_images_load(workspace, browser, monkeypatch):
    store_dirt_images(workspace, 1)
    monkeypatch.setenv(TOKEN_VARIABLE, "sesame")
    with serve_workspace(workspace) as url, browser.new_page() as page:
        page.goto(url)
        page.get_by_label("Token").fill("wrong")
        press_keys(page, "Enter")
        expect(page.get_by_role("alert")).to_have_text("The token is not valid.")

        page.get_by_label("Token").fill("sesame")
        press_keys(page, "Enter")

        expect(page.locator("img.last-image")).not_to_have_js_property("naturalWidth", 0)


@contextmanager
def serve_static_site(directory):
    """Serve `directory` on another loopback port, which is another origin, and yield its URL."""
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_page_of_another_site_can_link_but_not_post_read_or_embed(workspace, browser, tmp_path):
    [image_id] = store_dirt_images(workspace, 1)
    post_and_read_script = """async (url) => {
        const body = new Blob([JSON.stringify({ line: "default", label: "planted" })]);
        await fetch(`${url}/api/taxa`, { method: "POST", mode: "no-cors", body }).catch(() => {});
        return fetch(`${url}/api/models`).then((response) => response.text(), () => "blocked");
    }"""
    with (
        serve_workspace(workspace) as startup_url,
        serve_static_site(tmp_path) as site_url,
        browser.new_page() as page,
    ):
        url = startup_url.partition("/?")[0]
        (tmp_path / "index.html").write_text(
            f"<img src='{url}/api/images/{image_id}'><iframe src='{url}'></iframe><a href='{url}'>link</a>"
        )
        page.goto(startup_url)
        expect(page.get_by_role("heading", name="lake")).to_be_visible()
        assert page.url == f"{url}/"

        page.goto(site_url)

        assert page.evaluate(post_and_read_script, url) == "blocked"
        assert page.evaluate("document.images[0].naturalWidth") == 0
        assert page.frames[1].locator(".brand").count() == 0
        assert query_rows(workspace, "FROM taxa") == []
        page.get_by_role("link").click()
        expect(page.get_by_role("heading", name="lake")).to_be_visible()


def wait_for_displayed_cards(page):
    """Return the ids of the page's cards, once their images have been displayed for long enough."""
    expect(page.locator(".card").first).to_be_visible()
    wait_until(lambda: page.evaluate("[...document.images].every((image) => image.complete)"), timeout_s=30)
    page.wait_for_timeout(400)
    return page.locator(".card").evaluate_all("(cards) => cards.map((card) => card.dataset.id)")


@pytest.mark.usefixtures("fake_backbone")
def test_first_class_is_named_and_grown_with_no_model_and_only_shown_images_get_its_label(workspace, page):
    shutil.rmtree(workspace / "models")
    store_organism_images(workspace, ["daphnia", "asterionella"] * 40, **UNCLASSIFIED_COLUMNS)
    page.goto("/")
    expect(page.get_by_role("region", name="Getting started")).to_contain_text("train --from-labels")
    open_review_page(page)

    outlier_id, *named_ids = wait_for_displayed_cards(page)
    page.locator(".card").first.click()
    choose_label_by_search(page, "first taxon")
    page.get_by_role("button", name="Add and label").click()
    expected_labels = dict.fromkeys(named_ids, "first taxon")
    wait_for_stored_labels(workspace, expected_labels)
    expect(page.get_by_role("heading", name="Cluster 2 of")).to_be_visible()

    press_keys(page, "g")
    expect(page.get_by_role("heading", name="Growing first taxon")).to_be_visible()
    candidate_ids = wait_for_displayed_cards(page)
    assert {outlier_id, *named_ids}.isdisjoint(candidate_ids)
    assert len(candidate_ids) < 80 - len(named_ids) - 1
    # One image has not loaded, and the smaller window cuts off all rows but the first.
    page.locator(".card img").first.evaluate("(image) => image.replaceWith(new Image())")
    first_row_box = page.locator(".card").first.bounding_box()
    page.set_viewport_size({"width": 1400, "height": int(first_row_box["y"] + first_row_box["height"]) + 90})
    column_count = page.locator(".card").evaluate_all(
        "(cards) => cards.filter((card) => card.offsetTop === cards[0].offsetTop).length"
    )
    press_keys(page, "1")
    grown_labels = dict.fromkeys(candidate_ids[1:column_count], "first taxon")
    wait_for_stored_labels(workspace, expected_labels | grown_labels)
    expect(page.locator(".card[aria-selected=true]")).to_have_count(len(candidate_ids) - len(grown_labels))

    press_keys(page, "u")
    wait_for_stored_labels(workspace, expected_labels)
    press_keys(page, "x")
    expect(page.get_by_role("heading", name="part 1")).to_be_visible()
