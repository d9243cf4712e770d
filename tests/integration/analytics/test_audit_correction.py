"""Corrected counts hold under any mix of audit answers and chosen labels, through the real tables."""

from collections import Counter
from datetime import datetime

import numpy as np
import pytest
from PIL import Image

from taxastream.analytics.plots import plot_counts
from taxastream.core.workspace import Workspace
from taxastream.domain.records import PersonLabel, SampleRecord
from taxastream.review.audits import draw_audit, read_pending_audit_sheet
from taxastream.review.label_store import store_labels
from taxastream.survey import Selection, Survey
from tests.support.analytics import Scenario, select_taxon_values, store_human_labels
from tests.support.tables import query_rows, store_predictions, store_samples

LABELS = ["daphnia", "cyclops", "asterionella", "dirt"]
LITRES_PER_SAMPLE = 2


class SimulatedLake:
    """One stored sample a day, with known true labels. The dictionaries are by image id.

    Args:
        get_error_rate: A function of an image's confidence and predicted label.
    """

    def __init__(self, workspace, day_count, images_per_day, get_error_rate=lambda *_: 0):
        self.workspace = Workspace.open(workspace)
        self.rng = np.random.default_rng(0)
        days = [datetime(2024, 5, 1 + index) for index in range(day_count)]
        volume_ml = 1000 * LITRES_PER_SAMPLE
        store_samples(
            workspace,
            [SampleRecord("lake", str(day), images_per_day, day, volume_ml=volume_ml) for day in days],
        )
        image_days = [day for day in days for _ in range(images_per_day)]
        labels = self.rng.choice(LABELS, len(image_days), p=[0.6, 0.25, 0.1, 0.05]).tolist()
        confidences = self.rng.uniform(0.5, 1, len(image_days)).tolist()
        # Fixed ids make the draws reproducible, since an image's random key is a hash of its id.
        self.image_ids = [
            f"{day:%Y%m%dT%H%M%S}-{index:024x}-00000000" for index, day in enumerate(image_days)
        ]
        images = [
            (day, label, {"image_id": image_id, "confidence": confidence, "sample_id": str(day)})
            for image_id, day, label, confidence in zip(
                self.image_ids, image_days, labels, confidences, strict=True
            )
        ]
        store_predictions(workspace, "lake", images)

        self.predicted_labels = dict(zip(self.image_ids, labels, strict=True))
        self.confidences = dict(zip(self.image_ids, confidences, strict=True))
        self.periods = dict(zip(self.image_ids, (f"{day:%Y-%m-%d}" for day in image_days), strict=True))
        self.true_labels = dict(self.predicted_labels)
        for image_id, label in self.predicted_labels.items():
            if self.rng.random() < get_error_rate(self.confidences[image_id], label):
                self.true_labels[image_id] = LABELS[(LABELS.index(label) + 1) % len(LABELS)]

    def draw_sheet(self, image_count, **selection_fields):
        """Draw an audit, and return its image ids in the order of its sheet."""
        draw = draw_audit(self.workspace, Selection(**selection_fields), image_count, seed=0)
        return read_pending_audit_sheet(self.workspace, draw)["image_id"].to_pylist()

    def store_true_labels(self, image_ids, **label_fields):
        labels = {
            image_id: [PersonLabel(self.true_labels[image_id], **label_fields)] for image_id in image_ids
        }
        store_labels(self.workspace, labels, "import")

    def is_misclassified(self, image_id):
        return self.true_labels[image_id] != self.predicted_labels[image_id]

    def read_counts(self, **selection_fields):
        return Survey(self.workspace).counts(Selection(**selection_fields)).to_pylist()

    def compute_absolute_errors(self, rows):
        """Return the summed errors of the corrected and the plain counts. Assert that the intervals cover."""
        true_counts = Counter(self.true_labels.values())
        assert all(row["count_low"] <= true_counts[row["taxon"]] <= row["count_high"] for row in rows)
        return [
            sum(abs(row[column_name] - true_counts[row["taxon"]]) for row in rows)
            for column_name in ("corrected_count", "count")
        ]


def assert_counts_add_up(rows, image_count):
    assert sum(row["corrected_count"] for row in rows) == pytest.approx(image_count)
    for row in rows:
        assert row["validated"] <= row["count_low"] <= row["corrected_count"] <= row["count_high"]


def test_audit_corrects_the_counts_of_its_period(workspace, tmp_path):
    predicted_labels = ["daphnia"] * 3600 + ["cyclops"] * 400
    scenario = Scenario()
    scenario.add_sample("lake", "may", "2024-05-01", predicted_labels, volume_ml=2000)
    scenario.add_sample("lake", "june", "2024-06-01", ["cyclops"])
    image_ids = scenario.store_tables(workspace)[:-1]
    rng = np.random.default_rng(0)
    true_labels = {
        image_id: "cyclops" if rng.random() < 0.15 else label
        for image_id, label in zip(image_ids, predicted_labels, strict=True)
    }
    true_count = Counter(true_labels.values())["cyclops"]
    survey = Survey(workspace)
    may = Selection(by="month", until=datetime(2024, 6, 1))

    draw_audit(Workspace.open(workspace), may, 400, seed=1)
    sheet = read_pending_audit_sheet(Workspace.open(workspace))
    assert (len(sheet), sheet.column_names) == (400, ["image_id", "deployment", "source", "label"])

    drawn_ids = sheet["image_id"].to_pylist()
    # Errors that people searched for must not be taken for a random sample.
    searched_ids = set(image_ids[:2000]) - set(drawn_ids)
    store_human_labels(
        workspace, {image_id: "cyclops" for image_id in searched_ids if true_labels[image_id] == "cyclops"}
    )
    store_human_labels(workspace, {image_id: true_labels[image_id] for image_id in drawn_ids[:300]})
    assert len(read_pending_audit_sheet(Workspace.open(workspace))) == 100
    assert query_rows(workspace, "SELECT count(inclusion_probability) AS answers FROM labels") == [
        {"answers": 300}
    ]

    counts = survey.counts(Selection(by="month"))
    column_names = "correction audited count_low corrected_count count_high corrected_abundance"
    may_values, june_values = select_taxon_values(counts.to_pylist(), "cyclops", column_names)
    correction, answer_count, low, estimate, high, abundance = may_values
    assert (correction, answer_count, abundance) == ("audited", 300, pytest.approx(estimate / 2))
    assert june_values == ("uncorrected", 0, None, None, None, None)
    assert true_count - 450 < low < true_count < high < true_count + 450

    assert survey.audits_needed(0.9, may)["more_images"][0].as_py() == 0
    assert survey.audits_needed(0.1, may)["more_images"][0].as_py() > 0
    plot_counts(counts, tmp_path / "plot.png")
    assert Image.open(tmp_path / "plot.png").width > 500

    late_scenario = Scenario()
    late_scenario.add_sample("lake", "late", "2024-05-20", ["cyclops"], columns={"model_version": "later"})
    late_scenario.store_tables(workspace)
    rows = survey.counts(Selection(by="month")).to_pylist()
    assert select_taxon_values(rows, "cyclops", "correction mixed_models")[0] == ("partly audited", True)


def test_counts_add_up_under_any_mix_of_labels_and_end_at_the_truth(workspace):
    """Each day is an independent random case, with its own rates of each kind of label."""
    day_count = 30
    images_per_day = 40
    lake = SimulatedLake(workspace, day_count, images_per_day, lambda *_: 0.3)

    def choose_image_ids():
        rates = {period: lake.rng.choice([0, 0.2, 0.9]) for period in sorted(set(lake.periods.values()))}
        return [image_id for image_id in lake.image_ids if lake.rng.random() < rates[lake.periods[image_id]]]

    lake.store_true_labels(choose_image_ids())
    for label_choices, should_answer_audit in (([*LABELS, "Bythotrephes"], True), (["", "dirt"], False)):
        sheet = lake.draw_sheet(150)
        lake.store_true_labels(choose_image_ids(), is_inferred=True)
        lake.store_true_labels(sheet[:120])
        random_labels = {
            image_id: [PersonLabel(lake.rng.choice(label_choices).item())] for image_id in choose_image_ids()
        }
        store_labels(lake.workspace, random_labels, "import", should_answer_audit=should_answer_audit)

        corrected_rows = [row for row in lake.read_counts() if row["correction"] != "uncorrected"]
        periods = {row["period"] for row in corrected_rows}
        assert len(periods) > day_count / 2
        for period in periods:
            period_rows = [row for row in corrected_rows if row["period"] == period]
            assert_counts_add_up(period_rows, images_per_day)
            total_abundance = sum(row["corrected_abundance"] for row in period_rows)
            assert total_abundance == pytest.approx(images_per_day / LITRES_PER_SAMPLE)
    assert_counts_add_up(lake.read_counts(by="all", rank="phylum"), day_count * images_per_day)

    lake.store_true_labels(lake.image_ids)
    true_counts = Counter((lake.periods[image_id], label) for image_id, label in lake.true_labels.items())
    for row in lake.read_counts():
        expected_count = true_counts[row["period"], row["taxon"]]
        assert (row["count_low"], row["corrected_count"], row["count_high"]) == (expected_count,) * 3


@pytest.mark.parametrize("is_labelled_before_draw", [True, False])
def test_errors_that_people_removed_are_not_corrected_again(workspace, is_labelled_before_draw):
    lake = SimulatedLake(workspace, 1, 2000, lambda confidence, _: 0.6 if confidence < 0.6 else 0)
    least_confident_ids = sorted(lake.image_ids, key=lake.confidences.get)[:600]
    if is_labelled_before_draw:
        lake.store_true_labels(least_confident_ids)
    sheet = lake.draw_sheet(200)
    lake.store_true_labels(least_confident_ids)
    lake.store_true_labels(sheet)

    assert lake.compute_absolute_errors(lake.read_counts(by="all")) == pytest.approx([0, 0])
    assert set(sheet).isdisjoint(least_confident_ids) == is_labelled_before_draw


def test_chosen_errors_among_drawn_images_are_no_audit_answers(workspace):
    lake = SimulatedLake(workspace, 1, 2000, lambda _, label: 0.3 if label == "daphnia" else 0)
    sheet = lake.draw_sheet(400)
    misclassified_ids = list(filter(lake.is_misclassified, lake.image_ids))
    lake.store_true_labels(misclassified_ids[::2])
    assert {row["correction"] for row in lake.read_counts()} == {"uncorrected"}

    lake.store_true_labels(sheet[:300])

    corrected_error, plain_error = lake.compute_absolute_errors(lake.read_counts(by="all"))
    assert corrected_error < plain_error / 2


def test_draws_of_separate_days_each_correct_their_own_day(workspace):
    lake = SimulatedLake(workspace, 2, 1000)
    lake.true_labels |= dict.fromkeys(lake.image_ids[:1000], "cyclops")
    lake.store_true_labels(lake.draw_sheet(100, until=datetime(2024, 5, 2)))
    lake.store_true_labels(lake.draw_sheet(400, since=datetime(2024, 5, 2)))

    rows = lake.read_counts(by="all")

    corrected_error, plain_error = lake.compute_absolute_errors(rows)
    assert corrected_error < plain_error / 10
    assert {row["correction"] for row in rows} == {"audited"}


def test_image_with_two_labels_counts_for_both_at_any_rank(workspace):
    lake = SimulatedLake(workspace, 1, 100)
    store_human_labels(workspace, dict.fromkeys(lake.draw_sheet(99), "daphnia+cyclops"))

    [row] = [row for row in lake.read_counts(rank="phylum") if row["taxon"] == "Arthropoda"]

    assert 198 <= row["count_low"] <= row["corrected_count"] <= row["count_high"] <= 200


def test_inferred_labels_count_but_are_not_validated_and_answer_no_audit(workspace):
    lake = SimulatedLake(workspace, 1, 30, lambda *_: 1)
    lake.draw_sheet(10)
    lake.store_true_labels(lake.image_ids, is_inferred=True)

    rows = lake.read_counts()

    assert {row["taxon"]: row["count"] for row in rows if row["count"]} == Counter(lake.true_labels.values())
    assert {(row["correction"], row["validated"], row["audited"]) for row in rows} == {("uncorrected", 0, 0)}
    assert len(read_pending_audit_sheet(lake.workspace)) == 10


def test_single_corrections_of_drawn_images_are_no_random_sample(workspace):
    lake = SimulatedLake(workspace, 1, 1000, lambda *_: 0.05)
    sheet = lake.draw_sheet(200)
    lake.store_true_labels(sheet[:20])
    for image_id in filter(lake.is_misclassified, sheet[60:]):
        lake.store_true_labels([image_id])

    assert {row["audited"] for row in lake.read_counts(by="all")} == {20}


def test_sparse_corrected_counts_add_up_with_inferred_labels(workspace):
    lake = SimulatedLake(workspace, 1, 100)
    dirt_ids = [image_id for image_id, label in lake.predicted_labels.items() if label == "dirt"]
    inferred_labels = [PersonLabel("daphnia", is_inferred=True)]
    store_labels(lake.workspace, dict.fromkeys(dirt_ids, inferred_labels), "import")
    lake.store_true_labels([image_id for image_id in lake.draw_sheet(20) if image_id not in dirt_ids])

    rows = Survey(workspace).counts(Selection(by="all"), sparse=True).to_pylist()

    assert_counts_add_up(rows, 100)
    assert [row["corrected_count"] for row in rows] == [row["count"] for row in rows]
