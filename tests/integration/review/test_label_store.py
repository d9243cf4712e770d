"""The order of judgements, compare-and-set and undo."""

import random
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from taxastream.core.clock import Clock
from taxastream.core.workspace import Workspace
from taxastream.domain.records import PersonLabel
from taxastream.review.judgements import read_judgements
from taxastream.review.label_store import apply_labels, undo_change
from taxastream.storage.query import open_connection
from tests.support.clock import FakeClock
from tests.support.tables import append_rows, open_repository, query_rows

NOW = datetime.now(UTC)
DRAWN_ID = "drawn"


@pytest.fixture(scope="module")
def audited_template(tmp_path_factory):
    root = tmp_path_factory.mktemp("audited")
    audit_row = {"audit_id": DRAWN_ID, "image_id": DRAWN_ID, "draw": "draw-1", "inclusion_probability": 0.25}
    append_rows(root, "audits", [audit_row])
    open_repository(root, "labels")
    return root


@pytest.fixture
def audited_workspace(audited_template, tmp_path):
    """A workspace in which the image DRAWN_ID is pending in an audit."""
    return Workspace.open(shutil.copytree(audited_template, tmp_path / "workspace"))


def label_drawn_image(workspace, label, **options):
    return apply_labels(workspace, {DRAWN_ID: [label]}, "test", **options)


def read_current_label_rows(workspace, columns="label"):
    return [tuple(row.values()) for row in query_rows(workspace, f"SELECT {columns} FROM current_labels")]


@pytest.mark.parametrize("labelled_at", [None, NOW], ids=["untimed", "timed"])
def test_correction_takes_effect_after_the_clock_stepped_back(audited_workspace, labelled_at):
    label_drawn_image(audited_workspace, PersonLabel("fox"), clock=FakeClock(NOW + timedelta(days=3)))

    correction = PersonLabel("hare", labelled_at=labelled_at)
    change = label_drawn_image(audited_workspace, correction, clock=FakeClock(NOW))

    assert change.changed_ids == {DRAWN_ID}
    assert read_current_label_rows(audited_workspace) == [("hare",)]


def test_label_answers_the_audit_though_the_clock_reads_before_the_draw(audited_workspace):
    label_drawn_image(audited_workspace, PersonLabel("fox"), clock=FakeClock(NOW - timedelta(days=3)))

    assert read_current_label_rows(audited_workspace, "draw") == [("draw-1",)]


def test_label_can_be_edited_back_and_forth_under_one_time(audited_workspace):
    for name in ("fox", "hare", "fox"):
        change = label_drawn_image(audited_workspace, PersonLabel(name, labelled_at=datetime(2024, 5, 1)))

        assert change.changed_ids == {DRAWN_ID}
        assert read_current_label_rows(audited_workspace) == [(name,)]


def test_stale_version_stores_nothing_and_names_the_other_author(audited_workspace):
    label_drawn_image(audited_workspace, PersonLabel("fox", "Ana"))
    labels = {DRAWN_ID: [PersonLabel("hare", "Ben")], "other": [PersonLabel("hare", "Ben")]}

    change = apply_labels(audited_workspace, labels, "test", expected_versions=dict.fromkeys(labels, ""))

    assert change.changed_ids == {"other"}
    assert change.conflicts[DRAWN_ID].authors == ["Ana"]
    assert len(query_rows(audited_workspace, "FROM labels")) == 2


def test_commit_between_the_version_check_and_the_write_is_a_conflict(audited_workspace):
    class ConcurrentlyCommittingClock(Clock):
        def now(self):
            # The clock is read after the versions, and before the commit.
            label_drawn_image(audited_workspace, PersonLabel("fox", "Ana"))
            return NOW

    change = label_drawn_image(
        audited_workspace,
        PersonLabel("hare", "Ben"),
        expected_versions={DRAWN_ID: ""},
        clock=ConcurrentlyCommittingClock(),
    )

    assert change.changed_ids == set()
    assert list(change.conflicts) == [DRAWN_ID]
    assert [row["label"] for row in query_rows(audited_workspace, "FROM labels")] == ["fox"]


def test_undo_restores_the_author_count_and_audit_answer(audited_workspace):
    first_change = label_drawn_image(audited_workspace, PersonLabel("deer", "Ana", individual_count=4))
    second_change = label_drawn_image(audited_workspace, PersonLabel("fox", "Ben"))

    assert undo_change(audited_workspace, second_change).changed_ids == {DRAWN_ID}
    columns = "label, labelled_by, individual_count, draw, inclusion_probability"
    assert read_current_label_rows(audited_workspace, columns) == [("deer", "Ana", 4, "draw-1", 0.25)]
    assert undo_change(audited_workspace, first_change).changed_ids == {DRAWN_ID}
    assert read_current_label_rows(audited_workspace) == []


@pytest.mark.parametrize("colleague_label", ["hare", "fox"])
def test_undo_keeps_a_later_label_of_a_colleague(audited_workspace, colleague_label):
    change = label_drawn_image(audited_workspace, PersonLabel("fox", "Ana"))
    label_drawn_image(audited_workspace, PersonLabel(colleague_label, "Ben"))

    assert list(undo_change(audited_workspace, change).conflicts) == [DRAWN_ID]
    assert read_current_label_rows(audited_workspace, "label, labelled_by") == [(colleague_label, "Ben")]


def test_inferred_label_answers_no_audit_and_never_overrides_a_direct_one(audited_workspace):
    label_drawn_image(audited_workspace, PersonLabel("fox", is_inferred=True))
    assert read_current_label_rows(audited_workspace, "label, draw") == [("fox", None)]

    direct_change = label_drawn_image(audited_workspace, PersonLabel("fox"))
    inferred_change = label_drawn_image(audited_workspace, PersonLabel("hare", is_inferred=True))

    assert direct_change.changed_ids == {DRAWN_ID}
    assert list(inferred_change.superseded) == [DRAWN_ID]
    assert read_current_label_rows(audited_workspace, "label, draw") == [("fox", "draw-1")]


def generate_random_labels(rng):
    """Return one or two labels of one image, which may be withdrawals, inferred, or dated in the future."""
    labelled_at = rng.choice([None, None, NOW + timedelta(days=rng.randint(-3, 3))])
    is_inferred = rng.random() < 0.4
    names = rng.sample(["", "fox", "hare"], rng.randint(1, 2))
    author = rng.choice(["Ana", "Ben"])
    return [PersonLabel(name, author, labelled_at, is_inferred=is_inferred) for name in names]


def test_reported_outcome_equals_the_sql_view_after_random_changes(audited_workspace):
    rng = random.Random(7)
    image_ids = [DRAWN_ID, *map(str, range(40))]
    undoable_changes = []
    for step in range(12):
        if step % 3 == 2:
            change = undo_change(audited_workspace, undoable_changes.pop())
        else:
            labels = {image_id: generate_random_labels(rng) for image_id in image_ids}
            clock = FakeClock(NOW + timedelta(hours=rng.randint(-30, 30)))
            change = apply_labels(audited_workspace, labels, "test", clock=clock)
            undoable_changes.append(change)

        with open_connection(audited_workspace, ["labels", "current_labels"]) as connection:
            judgements = read_judgements(connection, image_ids)
            view_rows = connection.sql("SELECT label_id FROM current_labels").fetchall()
        judgement_label_ids = {row["label_id"] for judgement in judgements.values() for row in judgement.rows}
        assert {label_id for (label_id,) in view_rows} == judgement_label_ids
        for image_id, judgement in change.current_judgements.items():
            assert judgement.version_token == judgements[image_id].version_token
