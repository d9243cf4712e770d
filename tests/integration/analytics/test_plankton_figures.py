"""Abundance, diversity and sizes of water samples and continuous plankton cameras."""

import math
import shutil

import pytest

from taxastream.analytics.listings import list_samples
from taxastream.catalog.taxa import import_taxa
from taxastream.core.workspace import Workspace
from taxastream.survey import Selection, Survey
from tests.support.analytics import (
    TEN_DAYS_IN_MAY,
    CachedCounts,
    Scenario,
    select_taxon_values,
    store_human_labels,
)
from tests.support.tables import declare_deployment

LIVE_CAMERA_FIELDS = {"start": "2024-05-01", "live": "true", "ml_per_frame": "1", "frames_per_s": "1"}
LIVE_LITRES_PER_HOUR = 3.6
TAXONOMY_CSV = """label,kingdom,phylum,class,order,family,genus
cyclops,Animalia,Arthropoda,Copepoda,Cyclopoida,Cyclopidae,Cyclops
nauplius,Animalia,Arthropoda,Copepoda,Cyclopoida,Cyclopidae,Cyclops
copepodite,Animalia,Arthropoda,Copepoda,,,
daphnia,Animalia,Arthropoda,Branchiopoda,Anomopoda,Daphniidae,Daphnia
"""


def add_water_samples(scenario):
    for name, image_count in (("half received", 1), ("received", 2)):
        scenario.add_sample(
            name, "a", "2024-05-01", ["daphnia"] * image_count, expected_images=2, volume_ml=500
        )

    for name in ("retried", "retried and damaged"):
        retried_image_id = f"20240501T120000-{len(name):024}-00000000"
        scenario.add_sample(name, "bin", "2024-05-01", ["daphnia"] * 38, expected_images=40)
        scenario.add_images(name, [("2024-05-01", "daphnia")], sample_id="bin", image_id=retried_image_id)
        scenario.add_rejects(name, ["retried.png"], sample_id="bin", image_id=retried_image_id)
    scenario.add_rejects("retried and damaged", ["damaged.png"], sample_id="bin")

    scenario.add_sample("subsets", "subset", "2024-05-01", ["cyclops"] * 3, volume_ml=2000, is_subset=True)
    scenario.add_sample("subsets", "whole", "2024-05-02", ["cyclops", "daphnia", "daphnia"], volume_ml=2000)

    colony_labels = ["asterionella", "fragilaria", "fragilaria", "daphnia"]
    scenario.add_sample("colonies", "a", "2024-05-01", colony_labels, volume_ml=2000)

    scenario.add_sample("succession", "a", "2024-05-01", ["daphnia", "daphnia", "cyclops", "dirt"])
    scenario.add_sample("succession", "b", "2024-05-03", ["daphnia"] * 8, volume_ml=2000)
    scenario.add_sample("succession", "c", "2024-05-04", ["fragilaria"])


def add_continuous_cameras(scenario):
    flow_fields = {"ml_per_frame": "0,5", "frames_per_s": "2", "duty_cycle": "0.25"}
    scenario.add_deployment("flow", [("2024-05-01T10:00", "daphnia")] * 54, **flow_fields, **TEN_DAYS_IN_MAY)
    for name, times in (
        ("live", ["05-01T10:00", "05-02T03:00", "05-02T11:30", "05-04T20:10", "05-05T05:59"]),
        ("46 silent hours", ["05-01T00:30", "05-02T23:30"]),
    ):
        scenario.add_deployment(name, [(f"2024-{time}", "daphnia") for time in times], **LIVE_CAMERA_FIELDS)


@pytest.fixture(scope="module")
def counts(synthetic_template, tmp_path_factory):
    directory = tmp_path_factory.mktemp("plankton")
    workspace = shutil.copytree(synthetic_template, directory / "workspace")
    scenario = Scenario()
    add_water_samples(scenario)
    add_continuous_cameras(scenario)
    scenario.store_tables(workspace)
    taxa_path = directory / "taxa.csv"
    taxa_path.write_text("Label;Cells per image;Biovolume (µm3)\nFragilariales;10;\nAsterionella;7,5;300\n")
    import_taxa(Workspace.open(workspace), taxa_path)
    return CachedCounts(workspace)


def test_half_received_sample_is_not_a_low_count(counts):
    assert counts.select_values("half received", "daphnia", "count abundance") == []
    assert counts.select_values("received", "daphnia", "count abundance") == [(2, 4)]


def test_retried_reject_counts_once_towards_its_sample(counts):
    samples = list_samples(counts.workspace, Selection(deployments=["retried", "retried and damaged"]))

    assert samples["left_out"].to_pylist() == ["images to come", None]


def test_subset_gives_no_zero_and_does_not_change_the_rate_of_whole_samples(counts):
    assert counts.select_values("subsets", "cyclops", "count abundance") == [(3, None), (1, 0.5)]
    assert counts.select_values("subsets", "daphnia", "count abundance") == [(None, None), (2, 1)]
    assert counts.select_values("subsets", "cyclops", "effort abundance", by="all") == [(2, 0.5)]
    assert counts.select_values("subsets", "daphnia", "effort abundance", by="all") == [(2, 1)]


def test_subset_has_no_diversity(counts):
    diversity = Survey(counts.workspace).diversity(Selection(deployments="subsets"))

    assert diversity["richness"].to_pylist() == [None, 2]


def test_bray_curtis_compares_abundance_between_complete_sampled_periods(counts):
    survey = Survey(counts.workspace)
    selection = Selection(deployments=["succession", "subsets"])

    rows = survey.dissimilarity(selection).to_pylist()

    assert [(row["deployment"], row["other_period"], row["bray_curtis"]) for row in rows] == [
        ("succession", "2024-05-03", pytest.approx(3 / 7)),
        ("succession", "2024-05-04", 1),
    ]
    assert len(survey.dissimilarity(selection, all_pairs=True)) == 3


def test_cells_and_biovolume_need_a_factor_and_have_their_own_unit(counts):
    in_cells = {"rank": "order", "measure": "cells"}

    assert counts.select_values("colonies", "Fragilariales", "abundance unit", **in_cells) == [
        (27.5 / 2, "cells per litre")
    ]
    assert counts.select_values("colonies", "Anomopoda", "count abundance", **in_cells) == [(1, None)]
    assert counts.select_values("colonies", "asterionella", "abundance unit", measure="biovolume") == [
        (150, "um3 per litre")
    ]


def test_continuous_camera_has_its_volume_from_its_frame_rate(counts):
    first_day, *_ = counts.select_values("flow", "daphnia", "effort abundance unit events")

    assert first_day == (21.6, 2.5, "images per litre", None)


def test_live_camera_has_no_effort_while_it_is_silent(counts):
    efforts, cyclops_counts = zip(*counts.select_values("live", "cyclops", "effort count"), strict=True)

    assert [effort and round(effort / LIVE_LITRES_PER_HOUR) for effort in efforts] == [24, 12, None, 4, 6]
    assert cyclops_counts == (0, 0, None, 0, 0)
    assert counts.select_values("live", "cyclops", "effort", since="2024-05-04", until="2024-05-04") == [
        (efforts[3],)
    ]
    assert len(Survey(counts.workspace).counts(Selection(since="2024-06-01"))) == 0


def test_silence_of_46_hours_within_two_calendar_days_is_no_effort(counts):
    [(effort,)] = counts.select_values("46 silent hours", "daphnia", "effort", by="all")

    assert effort == pytest.approx(2 * LIVE_LITRES_PER_HOUR)


def test_human_label_replaces_the_prediction_and_an_unlearned_taxon_is_not_zero(workspace):
    scenario = Scenario()
    scenario.add_sample("lake", "a", "2024-05-01", ["daphnia"] * 3)
    scenario.add_sample("lake", "b", "2024-05-02", ["daphnia"])
    first_id, second_id, *_ = scenario.store_tables(workspace)
    store_human_labels(workspace, {first_id: "cyclops", second_id: "Bythotrephes"})
    store_human_labels(workspace, {first_id: "Cyclops+DIRT"})

    rows = Survey(workspace).counts().to_pylist()

    assert select_taxon_values(rows, "daphnia", "count") == [(1,), (1,)]
    assert select_taxon_values(rows, "cyclops", "count") == [(1,), (0,)]
    assert select_taxon_values(rows, "dirt", "count") == [(1,), (0,)]
    assert select_taxon_values(rows, "Bythotrephes", "count") == [(1,), (None,)]

    store_human_labels(workspace, {first_id: "", second_id: ""})

    assert select_taxon_values(Survey(workspace).counts().to_pylist(), "daphnia", "count") == [(3,), (1,)]


def test_coarse_labels_are_reported_and_only_organisms_make_diversity(workspace):
    scenario = Scenario()
    scenario.add_sample("lake", "a", "2024-05-01", ["daphnia"] * 3 + ["dirt"] + ["cyclops"] * 3)
    image_ids = scenario.store_tables(workspace)
    store_human_labels(workspace, {image_ids[-1]: "Arthropoda", image_ids[-2]: "unknown"})
    selection = Selection(rank="genus")

    count_rows = Survey(workspace).counts(selection).to_pylist()
    [diversity] = Survey(workspace).diversity(selection).to_pylist()

    assert select_taxon_values(count_rows, "Arthropoda", "count rank") == [(1, "phylum")]
    expected_shannon = -0.75 * math.log(0.75) - 0.25 * math.log(0.25)
    assert [diversity[name] for name in ("richness", "shannon", "simpson", "coarse_share")] == pytest.approx(
        [2, expected_shannon, 0.375, 0.2]
    )


def test_labels_are_related_by_their_lineage_without_a_rank(workspace, tmp_path):
    taxonomy_path = tmp_path / "taxonomy.csv"
    taxonomy_path.write_text(TAXONOMY_CSV)
    scenario = Scenario()
    scenario.add_deployment("lake", start="2024-05-01", end="2024-05-02", ml_per_frame="1", frames_per_s="1")
    scenario.add_images(
        "lake", [("2024-05-01", label) for label in ("cyclops", "daphnia", "daphnia", "dirt")]
    )
    scenario.add_images("lake", [("2024-05-02", "dirt")])
    image_ids = scenario.store_tables(workspace)
    store_human_labels(workspace, {image_ids[3]: "copepodite", image_ids[4]: "nauplius"})
    survey = Survey(workspace)
    selection = Selection(by="all", taxonomy=taxonomy_path)

    [diversity] = survey.diversity(selection).to_pylist()
    ranks = {row["taxon"]: row["rank"] for row in survey.counts(selection, sparse=True).to_pylist()}
    [history] = survey.detection_history("Cyclops", selection, occasion_days=1).to_pylist()

    assert [diversity[name] for name in ("richness", "simpson", "coarse_share")] == pytest.approx(
        [2, 0.5, 0.2]
    )
    assert ranks == {"cyclops": "genus", "daphnia": "genus", "nauplius": None, "copepodite": None}
    assert (history["y.1"], history["y.2"]) == (1, 1)


def test_sizes_follow_the_pixel_size(workspace):
    scenario = Scenario()
    scenario.add_sample(
        "lake", "a", "2024-05-01", ["daphnia"] * 3, volume_ml=2000, columns={"diameter_px": 33.0}
    )
    scenario.store_tables(workspace)

    sizes = Survey(workspace).sizes().select(["from_um", "count", "abundance"])

    assert sizes.to_pylist() == [{"from_um": 64, "count": 3, "abundance": 1.5}]
    declare_deployment(workspace, "lake", pixel_um="4")
    assert Survey(workspace).sizes()["from_um"].to_pylist() == [128]
