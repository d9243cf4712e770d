"""All spellings of a taxon resolve to one, and the taxa sheet adds to what is known of it."""

import pytest

from taxastream.catalog.taxa import import_taxa, load_workspace_resolver, store_taxa
from taxastream.core.workspace import Workspace
from taxastream.domain.records import PersonLabel
from taxastream.errors import UserError
from taxastream.review.label_store import store_labels
from taxastream.survey import Selection, Survey
from taxastream_taxonomy.lineages import RANKS
from tests.support.tables import query_rows, store_predictions

WORMS_PREFIX = "urn:lsid:marinespecies.org:taxname:"
CERATIUM = "living>Eukaryota>Harosa>Dinophyceae>Ceratiaceae>Ceratium"
DAPHNIA = ("Animalia", "Arthropoda", "Branchiopoda", "Anomopoda", "Daphniidae", "Daphnia", None)


def import_taxa_csv(directory, text):
    file = directory / "taxa.csv"
    file.write_text(text)
    import_taxa(Workspace.open(directory), file)
    return load_workspace_resolver(Workspace.open(directory))


def resolve_stored_labels(directory, hierarchies):
    workspace = Workspace.open(directory)
    labels = {label: [PersonLabel(label, hierarchy=hierarchy)] for label, hierarchy in hierarchies.items()}
    store_labels(workspace, labels, "import")
    resolver = load_workspace_resolver(workspace)
    return [resolver.resolve_label(max(resolver.manifests, default=None), label) for label in hierarchies]


def test_spellings_of_one_taxon_are_counted_together(workspace):
    labels = [PersonLabel("Ceratium<Ceratiaceae", hierarchy=CERATIUM)]
    labels += map(PersonLabel, ["ceratium", "CERATIUM sp.", "Ceratium Schrank, 1793", "Daphnia<Daphniidae"])
    image_ids = store_predictions(workspace, "bay", [("2024-05-01", "daphnia")] * 6)
    labels_by_image = {image_id: [label] for image_id, label in zip(image_ids, labels, strict=False)}
    store_labels(Workspace.open(workspace), labels_by_image, "import")

    rows = Survey(workspace).counts(Selection(by="all")).to_pylist()

    counts = sorted((row["taxon"], row["count"]) for row in rows if row["count"])
    assert counts == [("ceratium", 4), ("daphnia", 2)]


def test_every_spelling_gets_the_scientific_name_of_one_hierarchy(workspace):
    resolved = resolve_stored_labels(workspace, {"ceratium": None, "Ceratium<Ceratiaceae": CERATIUM})
    assert [(label.label, label.attributes["scientific_name"]) for label in resolved] == [
        ("ceratium", "Ceratium")
    ] * 2


def test_life_stages_and_homonyms_stay_apart(workspace):
    import_taxa_csv(workspace, "label,kingdom,phylum\nctenophora,Animalia,Ctenophora")
    hierarchies = {
        "nauplii<Copepoda": None,
        "nauplii<Cirripedia": None,
        "nauplii": None,
        "Ctenophora<Bacillariophyta": "living>Eukaryota>Harosa>Bacillariophyta>Ctenophora",
        "Ctenophora<Metazoa": "living>Eukaryota>Opisthokonta>Metazoa>Ctenophora",
    }
    resolved = resolve_stored_labels(workspace, hierarchies)
    assert [label.label for label in resolved] == [*list(hierarchies)[:4], "ctenophora"]
    assert [label.lineage[0] for label in resolved[3:]] == [None, "Animalia"]


def test_a_species_resolves_to_its_label_but_not_to_a_life_stage(tmp_path):
    resolver = import_taxa_csv(
        tmp_path,
        "label,scientific_name,sensitive\ndeer,Cervus elaphus,yes\nfox_cub,Vulpes vulpes,\nLynx,,yes",
    )
    labels = ["Cervus elaphus Linnaeus, 1758", "Vulpes vulpes", "lynx_lynx"]
    resolved = [resolver.resolve_label(None, label) for label in labels]
    assert [(label.label, label.is_sensitive) for label in resolved] == [
        ("deer", True),
        ("Vulpes vulpes", False),
        ("lynx_lynx", True),
    ]


def test_the_kind_column_overrides_the_name_and_survives_a_blank_cell(tmp_path):
    import_taxa_csv(tmp_path, "label,kind\nranger,Organism\nSam,person\nSetup,non-living")
    resolver = import_taxa_csv(tmp_path, "label,kind,living\nSam,,yes\ntourist,,yes\nhaze,unknown,")
    kinds = [
        resolver.resolve_label(None, label).kind for label in ("Ranger", "sam", "setup", "tourist", "haze")
    ]
    assert kinds == ["organism", "human", "non-living", "human", "unidentified"]
    with pytest.raises(UserError, match=r"line 2: 'humen' is not a kind"):
        import_taxa_csv(tmp_path, "label,kind,living\nSam,humen,yes")
    assert (
        import_taxa_csv(tmp_path, "label,kind,living\nSam,diatom,yes").resolve_label(None, "Sam").kind
        == "human"
    )


def test_a_sheet_with_some_ranks_keeps_the_others(tmp_path):
    lineage_cells = ",".join(DAPHNIA[:-1])
    header = ",".join(RANKS[:-1])
    import_taxa_csv(tmp_path, f"label,{header}\nflea,{lineage_cells}\nfox,Animalia,Chordata,,,Canidae,Vulpes")
    assert (
        import_taxa_csv(tmp_path, "label,genus\nflea,Daphnia").resolve_label(None, "flea").lineage == DAPHNIA
    )
    assert (
        import_taxa_csv(tmp_path, "label,order\nflea,Anomopoda").resolve_label(None, "flea").lineage
        == DAPHNIA
    )
    # A label that moves to another genus must not keep its former family.
    assert import_taxa_csv(tmp_path, "label,genus\nfox,Daphnia").resolve_label(None, "fox").lineage == DAPHNIA


def test_a_sheet_with_some_ranks_keeps_those_of_the_model(workspace):
    resolver = load_workspace_resolver(Workspace.open(workspace))
    version = next(
        version for version, manifest in resolver.manifests.items() if "daphnia" in manifest.lineages
    )
    expected_lineage = resolver.resolve_label(version, "daphnia").lineage
    assert expected_lineage[0] == "Animalia"
    resolver = import_taxa_csv(workspace, "label,genus\ndaphnia,Daphnia")
    assert resolver.resolve_label(version, "daphnia").lineage == expected_lineage


def test_summary_rows_are_not_taxa(tmp_path):
    import_taxa_csv(
        tmp_path,
        "label,cells_per_image\nTotanus,8\nTotal,20\n"
        "Total zooplankton,20\nGrand total:,20\nMittelwert,#DIV/0!",
    )
    assert query_rows(tmp_path, "select label from taxa") == [{"label": "Totanus"}]


@pytest.mark.parametrize(
    ("columns", "cells", "expected_id"),
    [
        ("AphiaID", "148954.0", f"{WORMS_PREFIX}148954"),
        ("scientific_name_id", "worms:148954", f"{WORMS_PREFIX}148954"),
        ("scientific_name_id,cells_per_image", "148954,7.5", f"{WORMS_PREFIX}148954"),
        ("scientific_name_id,cells_per_image", "7598904,7.5", "7598904"),
        ("scientific_name_id", "5219243", "5219243"),
        ("scientific_name_id", "109506.0", f"{WORMS_PREFIX}109506"),
        ("scientific_name_id", "2114621", "2114621"),
        ("usageKey", "5219243", "https://www.gbif.org/species/5219243"),
    ],
)
def test_a_number_gets_only_the_authority_that_its_sheet_states(tmp_path, columns, cells, expected_id):
    resolver = import_taxa_csv(tmp_path, f"label,{columns}\ntaxon,{cells}")
    assert resolver.resolve_label(None, "taxon").attributes["scientific_name_id"] == expected_id


def test_a_rounded_identifier_is_refused(tmp_path):
    with pytest.raises(UserError, match="formatted as a number"):
        import_taxa_csv(tmp_path, "label,AphiaID\ntaxon,1.49E+05")


def test_identifiers_of_table_format_1_are_repaired_when_read(tmp_path):
    stored_ids = {"a": "160567.0", "b": f"{WORMS_PREFIX}5219243", "c": f"{WORMS_PREFIX}148954"}
    rows = [{"label_key": key, "label": key, "scientific_name_id": text} for key, text in stored_ids.items()]
    store_taxa(Workspace.open(tmp_path), rows)
    resolver = load_workspace_resolver(Workspace.open(tmp_path))
    resolved_ids = [
        resolver.resolve_label(None, label).attributes["scientific_name_id"] for label in stored_ids
    ]
    assert resolved_ids == [f"{WORMS_PREFIX}160567", "5219243", f"{WORMS_PREFIX}148954"]


def test_two_spellings_on_one_image_count_once(workspace):
    [image_id] = store_predictions(workspace, "bay", [("2024-05-01", "daphnia")])
    labels = [PersonLabel(label) for label in ("cyclops", "Cyclops sp.", "daphnia")]
    store_labels(Workspace.open(workspace), {image_id: labels}, "import")

    rows = Survey(workspace).counts(Selection(by="all"), sparse=True).to_pylist()

    assert [(row["taxon"], row["corrected_count"]) for row in rows] == [("cyclops", 1), ("daphnia", 1)]
