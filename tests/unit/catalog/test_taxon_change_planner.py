"""The rules of renames, merges and undos, on tables in memory."""

import random
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import count

import duckdb
import pyarrow as pa
import pytest

from taxastream.catalog.taxa import load_label_resolver
from taxastream.catalog.taxon_change_planner import TaxonChangePlanner
from taxastream.errors import UserError
from taxastream.storage.schemas import SCHEMAS
from tests.support.models import build_manifest


class InMemoryCatalog:
    """One model with the simulated classes, and the tables that the planner reads."""

    def __init__(self):
        self._connection = duckdb.connect(config={"threads": 1})
        self._manifests = {"v1": build_manifest()}
        self._rows_by_table = {}
        for table_name in ("predictions", "detections", "labels", "taxa", "alerts", "taxon_changes"):
            self.append_rows(table_name)

    def append_rows(self, table_name, *rows):
        stored_rows = self._rows_by_table.setdefault(table_name, [])
        stored_rows += [row | {"stored_at": datetime.now(UTC)} for row in rows]
        table = pa.Table.from_pylist(stored_rows, SCHEMAS[table_name])
        self._connection.register(table_name, table)
        if table_name == "labels":
            self._connection.register("current_labels", table)

    def store_labels(self, *labels):
        self.append_rows("labels", *({"image_id": "", "label": label} for label in labels))

    def store_taxon(self, label, **columns):
        self.append_rows("taxa", {"label_key": label.lower(), "label": label, **columns})

    def apply_change(self, action, *labels):
        """Change all but the last of `labels` into the last, or undo the change with a number."""
        planner = TaxonChangePlanner(self._connection, self._manifests)
        if action == "undo":
            change = planner.plan_undo(labels[0] if labels else None)
        else:
            change, _ = planner.plan_change(action, labels[:-1], labels[-1])
        self.append_rows("taxon_changes", asdict(change))
        return change

    def resolve_labels(self, *labels):
        resolver = load_label_resolver(self._connection, self._manifests)
        return [resolver.resolve_label("v1", label) for label in labels]


@pytest.fixture
def catalog():
    return InMemoryCatalog()


def test_invalid_changes_name_their_remedy(catalog):
    catalog.store_labels("hiker", "unidentified")
    catalog.store_taxon("Sam", kind="organism")
    catalog.apply_change("rename", "cyclops", "copepod")
    catalog.apply_change("merge", "copepod", "daphnia")
    expected_messages = {
        ("rename", "daphnya", "x"): "Did you mean 'daphnia'?",
        ("rename", "Arthropoda", "x"): "a name in the lineages",
        ("rename", "cyclops", "x"): "is now 'daphnia'",
        ("rename", "daphnia", "DIRT"): "taxa merge",
        ("rename", "daphnia", "daphnia"): "already has the name",
        ("rename", "dirt", "cyclops"): "former name of 'daphnia'",
        ("rename", "dirt", " _ "): "cannot be a taxon's name",
        ("rename", "dirt", "Unclassified"): "reserved",
        ("rename", "hiker", "Sam"): "images are withheld",
        ("merge", "hiker", "daphnia"): "cannot be one taxon",
        ("merge", "unidentified", "daphnia"): "outside a model's domain",
        ("undo", 1): "taxa undo 2",
        ("undo", 3): "No change 3",
    }
    for arguments, expected_message in expected_messages.items():
        with pytest.raises(UserError, match=expected_message):
            catalog.apply_change(*arguments)


def test_new_name_inherits_protection_and_kind(catalog):
    catalog.store_labels("hiker", "truck", "empty", "Setup")
    for labels in [("hiker", "a"), ("a", "b"), ("truck", "c"), ("empty", "d"), ("dirt", "e"), ("Setup", "f")]:
        catalog.apply_change("rename", *labels)

    person, vehicle, empty, dirt, setup = catalog.resolve_labels(*"bcdef")

    assert (person.kind, person.is_camera_handling) == ("human", False)
    assert (vehicle.is_vehicle, empty.is_empty, setup.is_camera_handling) == (True, True, True)
    assert dirt.kind == "non-living"


def test_merged_taxon_has_the_common_ancestor_and_stays_sensitive_after_an_undo(catalog):
    catalog.store_taxon("Cyclopidae", sensitive=True)
    catalog.store_taxon("daphnia", cells_per_image=3.0)
    catalog.store_taxon("cyclops", cells_per_image=5.0)
    catalog.apply_change("rename", "cyclops", "copepod")
    catalog.apply_change("merge", "daphnia", "copepod", "grazers")

    daphnia, cyclops = catalog.resolve_labels("daphnia", "cyclops")
    assert (daphnia.label, daphnia.is_sensitive) == ("grazers", True)
    assert daphnia.lineage[:3] == ("Animalia", "Arthropoda", None)
    assert [taxon.attributes["cells_per_image"] for taxon in (daphnia, cyclops)] == [3, 5]

    catalog.store_labels("grazers")
    catalog.apply_change("undo")
    catalog.apply_change("undo")
    taxa = catalog.resolve_labels("grazers", "daphnia")
    assert [(taxon.label, taxon.is_sensitive) for taxon in taxa] == [("grazers", True), ("daphnia", False)]


def test_undo_does_not_silently_unprotect_labels_of_a_sensitive_part(catalog):
    catalog.store_taxon("cyclops", sensitive=True)
    catalog.apply_change("merge", "cyclops", "daphnia")
    catalog.store_labels("daphnia")
    with pytest.raises(UserError, match="`sensitive` for 'daphnia'"):
        catalog.apply_change("undo")

    catalog.store_taxon("daphnia", sensitive=False)
    catalog.apply_change("undo")

    assert [taxon.is_sensitive for taxon in catalog.resolve_labels("cyclops", "daphnia")] == [True, False]


def test_flag_that_was_imported_under_the_new_name_survives_an_undo(catalog):
    catalog.apply_change("rename", "daphnia", "flea")
    catalog.store_taxon("flea", sensitive=True)
    assert catalog.resolve_labels("daphnia")[0].is_sensitive

    catalog.apply_change("undo")

    [taxon] = catalog.resolve_labels("daphnia")
    assert (taxon.label, taxon.is_sensitive) == ("daphnia", True)


@pytest.mark.parametrize("seed", range(2))
def test_labels_follow_random_changes_and_each_undo_restores_the_earlier_names(catalog, seed):
    rng = random.Random(seed)
    stored_labels = ["daphnia", "cyclops", "asterionella", "fragilaria"]
    expected_names = {label: label for label in stored_labels}
    # Per change in effect: the names that its undo must give, and how it maps a later label back.
    undo_stack = []
    step_count = 25
    for step in count():
        current_names = sorted({expected_names[label] for label in stored_labels})
        action = rng.choice(["rename", "rename", "merge", "label", "undo"]) if step < step_count else "undo"
        if action == "label":
            name = label = rng.choice(current_names)
            catalog.store_labels(label)
            stored_labels.append(label)
            for earlier_names, former_names in reversed(undo_stack):
                name = earlier_names.setdefault(label, former_names.get(name, name))
                earlier_names.setdefault(name, name)
        elif action != "undo":
            old_labels = rng.sample(current_names, min(len(current_names), 1 if action == "rename" else 2))
            new_label = rng.choice(["p", "q", "r", "daphnia", "cyclops"])
            try:
                change = catalog.apply_change(action, *old_labels, new_label)
            except UserError:
                continue
            undo_stack.append(
                (expected_names, {new_label: old_labels[0]} if len(change.old_labels) == 1 else {})
            )
            expected_names = {
                label: new_label if name in old_labels else name for label, name in expected_names.items()
            }
            expected_names[new_label] = new_label
        elif undo_stack:
            catalog.apply_change("undo")
            expected_names, _ = undo_stack.pop()
        elif step >= step_count:
            break
        resolved_names = [taxon.label for taxon in catalog.resolve_labels(*stored_labels)]
        assert resolved_names == [expected_names[label] for label in stored_labels]
