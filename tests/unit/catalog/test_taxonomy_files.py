import json

import pytest

from taxastream.catalog.taxonomy_files import read_taxonomy, read_taxonomy_for_labels
from taxastream.errors import UserError
from taxastream_taxonomy.lineages import NO_LINEAGE, RANKS
from tests.support.environment import get_sample_path

CLEAN_CSV = """label,class,order,genus,species,note
Krümel,,,,,x
water_flea,Branchiopoda,Anomopoda,Daphnia,magna,
larva,Copepoda
"""
LABELS = ["Krümel", "water_flea", "larva"]
EXPECTED_LINEAGES = {
    "Krümel": NO_LINEAGE,
    "water_flea": (None, None, "Branchiopoda", "Anomopoda", None, "Daphnia", "Daphnia magna"),
    "larva": (None, None, "Copepoda", None, None, None, None),
}


def read_taxonomy_content(tmp_path, content, labels=LABELS):
    path = tmp_path / "taxonomy.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_taxonomy_for_labels(path, labels)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_CSV,
        CLEAN_CSV.replace(",", ";").replace("\n", "\r\n").encode("cp1252"),
        CLEAN_CSV.replace(",", "\t").encode("utf-16"),
        CLEAN_CSV.upper().encode("utf-8-sig"),
        "Taxa of the lake, by class\n\n" + CLEAN_CSV.replace("\n", "\n,,,\n"),
        CLEAN_CSV.replace("water_flea", " Water flea ").replace(",,,,,", ",NA,NA,,,"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read_taxonomy_content(tmp_path, content).lineages == EXPECTED_LINEAGES


def test_labels_may_be_the_deepest_rank_itself(tmp_path):
    taxonomy = read_taxonomy_content(
        tmp_path, "order,genus\nAnomopoda,Daphnia\nCalanoida,\n", ["daphnia", "calanoida"]
    )
    assert [lineage[3] for lineage in taxonomy.lineages.values()] == ["Anomopoda", "Calanoida"]


def test_labels_may_be_genera_in_a_table_of_species(tmp_path):
    taxonomy = read_taxonomy_content(tmp_path, "genus,species\nDaphnia,magna\nDaphnia,pulex\n", ["daphnia"])
    assert taxonomy.get_lineage("daphnia")[-2:] == ("Daphnia", None)


def test_blank_upper_ranks_are_filled_from_other_rows_unless_the_name_is_ambiguous(tmp_path):
    rows = [
        "a,Animalia,Cyclopoida,Cyclops",
        "b,,Cyclopoida,",
        "c,Animalia,,Iris",
        "d,Plantae,,Iris",
        "e,,,Iris",
    ]
    taxonomy = read_taxonomy_content(tmp_path, "\n".join(["label,kingdom,order,genus", *rows]), list("abcde"))
    assert [lineage[0] for lineage in taxonomy.lineages.values()] == [
        "Animalia",
        "Animalia",
        "Animalia",
        "Plantae",
        None,
    ]


def test_a_missing_label_is_named_with_near_matches(tmp_path, caplog):
    assert list(read_taxonomy_content(tmp_path, CLEAN_CSV, ["larva", "water_fleas"]).lineages) == ["larva"]
    assert "water_fleas (near: water_flea)" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a,b\n1,2\n", "no header row"),
        ("", "no header row"),
        ("label,order\nother,Ploima\n", "No column of"),
        ("label,order\nlarva,Ploima\nLarva,Diptera\n", "lines 2 and 3"),
        ("label,order\nlarva,Ploima,extra\n", "line 2 has more cells"),
        ("label,order,living\nlarva,Ploima,dead\n", "line 2, living: 'dead' is neither"),
        ('label,order\nlarva,"Ploima\nwater_flea,Anomopoda\n', "line 2 opens a quote"),
        ("[1, 2]", "iNaturalist"),
        ("[" * 100_000, "iNaturalist"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    with pytest.raises(UserError, match=cause) as error:
        read_taxonomy_content(tmp_path, content)
    assert "taxonomy.csv" in str(error.value)


def test_inaturalist_categories_are_found_by_name_or_by_id():
    path = get_sample_path("formats/taxonomy/inat2018/categories.json")
    records = json.loads(path.read_text())
    by_name = read_taxonomy(path, [record["name"] for record in records])
    by_id = read_taxonomy(path, [str(record["id"]) for record in records])
    assert list(by_name.lineages.values()) == list(by_id.lineages.values())
    assert len({lineage[RANKS.index("genus")] for lineage in by_id.lineages.values()}) == 4401
    assert by_id.get_lineage("0")[-3:] == ("Amphinomidae", "Hermodice", "Hermodice carunculata")
    assert sum(lineage[RANKS.index("order")] is None for lineage in by_id.lineages.values()) == 31


def test_a_darwin_core_table_may_lack_a_rank():
    taxonomy = read_taxonomy_for_labels(
        get_sample_path("formats/taxonomy/dwc_taxon/taxon.csv"), ["sinelobus_vanhaareni"]
    )
    assert taxonomy.get_lineage("sinelobus_vanhaareni") == (
        "Animalia",
        "Arthropoda",
        None,
        "Tanaidacea",
        "Tanaidae",
        "Sinelobus",
        "Sinelobus vanhaareni",
    )


def test_a_worms_match_gives_the_accepted_name_for_the_name_that_was_sent():
    taxonomy = read_taxonomy_for_labels(
        get_sample_path("formats/taxonomy/worms_match/taxonameAbund_matched.txt"),
        ["Mytilus edulis platensis", "Siphonaria lessoni"],
    )
    assert [lineage[-2:] for lineage in taxonomy.lineages.values()] == [
        ("Mytilus", "Mytilus platensis"),
        ("Siphonaria", "Siphonaria lessonii"),
    ]


def test_zoolake_is_keyed_by_its_directory_names_and_marks_non_living_labels():
    labels = sorted(directory.name for directory in get_sample_path("data/zoolake/train").iterdir())
    taxonomy = read_taxonomy_for_labels(get_sample_path("data/zoolake/taxonomy.csv"), labels)
    assert list(taxonomy.lineages) == labels
    assert taxonomy.non_living == {"copepod_skins", "daphnia_skins", "dirt", "unknown"}
