import random
from pathlib import PureWindowsPath

from taxastream.exports.folders import assign_directory_names
from taxastream.sources.files import is_system_name
from taxastream_taxonomy.lineages import normalize_name


def test_valid_labels_keep_their_names_and_others_yield():
    labels = ["a_b", "a/b", "..", "CON", "images.csv", "Großer Wasserfloh", "nauplii<Copepoda"]

    assert assign_directory_names(labels) == {
        "a_b": "a_b",
        "a/b": "a_b (2)",
        "..": "__",
        "CON": "_CON",
        "images.csv": "images.csv (2)",
        "Großer Wasserfloh": "Großer Wasserfloh",
        "nauplii<Copepoda": "nauplii_Copepoda",
    }


def test_any_labels_get_distinct_names_that_are_one_visible_path_component():
    rng = random.Random(0)
    parts = [*"aA_ ./\\:-\0\n", "(2)", "nul", "@eaDir", "鹿" * 50]
    labels = {"".join(rng.choices(parts, k=rng.randint(1, 4))) for _ in range(500)}

    names = list(assign_directory_names(labels).values())

    assert len(set(map(normalize_name, names))) == len(labels)
    for name in names:
        assert PureWindowsPath(name).parts == (name,)
        assert not is_system_name(name)
        assert name.isprintable()
        assert name == name.rstrip(". ")
        assert len(name.encode()) <= 255
