"""Retraining on a library whose classes have changed, and without any library."""

import shutil
from dataclasses import replace

import pytest

from taxastream.catalog.taxa import store_taxa
from taxastream.catalog.taxon_changes import merge_taxa
from taxastream.core.settings import RetrainSettings, Settings
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.media.hashing import compute_content_hash
from taxastream.models.layout import CLASS_SET_PREFIX
from taxastream.models.registry import ModelRegistry
from taxastream.models.training_records import TrainingRecords
from taxastream.retraining.dataset import build_retraining_dataset
from taxastream.retraining.promotion import finish_passed_decision
from taxastream.retraining.runner import retrain_model
from taxastream.retraining.schedule import MANUAL_CAUSE, SCHEDULE_CAUSE
from tests.support.models import write_synthetic_model
from tests.support.retraining import classify_season, store_true_labels
from tests.support.tables import query_rows, store_predictions


def hash_files(paths):
    return {compute_content_hash(path.read_bytes()) for path in paths}


def get_champion(workspace):
    return ModelRegistry(workspace).get_current_model("default")


class SimulatedLibrary:
    """Twelve files per class, of which the champion records eight as trained on and four as validation."""

    def __init__(self, workspace_root, directory):
        self.workspace = Workspace.open(workspace_root)
        self.directory = directory
        self.validation_hashes = set()
        self._hashes_by_set = {"train": set(), "validation": self.validation_hashes}
        for class_directory in directory.iterdir():
            paths = sorted(class_directory.iterdir())
            self._hashes_by_set[CLASS_SET_PREFIX + class_directory.name] = hash_files(paths[:8])
            self._hashes_by_set["train"] |= hash_files(paths[:8])
            self.validation_hashes |= hash_files(paths[8:])
        champion = get_champion(self.workspace)
        champion.write_content_hashes(self._hashes_by_set)
        TrainingRecords(self.workspace).save_origin(champion.version, {"data": [str(directory)]})

    def remove_class_records(self):
        hashes_by_set = {name: self._hashes_by_set[name] for name in ("train", "validation")}
        get_champion(self.workspace).write_content_hashes(hashes_by_set)

    def move_files(self, label, new_label, selection=slice(None)):
        (self.directory / new_label).mkdir(exist_ok=True)
        for path in sorted((self.directory / label).iterdir())[selection]:
            path.rename(self.directory / new_label / f"{label}-{path.name}")

    def build_dataset(self):
        return build_retraining_dataset(self.workspace, get_champion(self.workspace))


@pytest.fixture
def library(workspace, simulated_lake, fake_backend, tmp_path):
    return SimulatedLibrary(workspace, shutil.copytree(simulated_lake / "val", tmp_path / "library"))


def register_pond_challenger(workspace, received_inputs):
    """Return a `TrainFunction` whose model calls daphnia `flea` and dirt `speck`, and has no other class."""

    def register_challenger(inputs, _recipe):
        received_inputs.append(inputs)
        return write_synthetic_model(workspace.root, labels=("flea", "speck"), member_count=2)

    return register_challenger


@pytest.mark.parametrize("has_class_records", [True, False])
def test_merged_split_and_removed_directories_are_recognized(library, has_class_records):
    if not has_class_records:
        library.remove_class_records()
    library.move_files("dirt", "cyclops", slice(1))
    library.move_files("asterionella", "diatoms")
    library.move_files("fragilaria", "diatoms")
    library.move_files("daphnia", "small", slice(0, None, 2))
    library.move_files("daphnia", "large")
    library.move_files("cyclops", "large", slice(1))
    shutil.rmtree(library.directory / "dirt")

    dataset = library.build_dataset()

    assert {label: sorted(labels) for label, labels in dataset.class_mapping.successors.items()} == {
        "asterionella": ["diatoms"],
        "fragilaria": ["diatoms"],
        "daphnia": ["large", "small"],
    }
    assert dataset.class_mapping.translate_true_label("daphnia") is None
    assert {example.label for example in dataset.inputs.train} == {"diatoms", "small", "large", "cyclops"}
    assert dataset.inputs.taxonomy.lineages["diatoms"][-3:] == ("Fragilariaceae", None, None)
    test_hashes = hash_files(example.path for example in dataset.random_test_examples)
    assert len(test_hashes) == 16
    assert test_hashes <= library.validation_hashes
    assert test_hashes.isdisjoint(hash_files(example.path for example in dataset.inputs.train))


def test_unchanged_library_is_read_under_the_merged_name(library):
    merge_taxa(library.workspace, ["asterionella", "fragilaria"], "diatoms")

    dataset = library.build_dataset()

    assert sum(example.label == "diatoms" for example in dataset.inputs.train) == 16
    assert sum(example.label == "diatoms" for example in dataset.random_test_examples) == 8


def test_renamed_directory_of_a_sensitive_taxon_is_refused(library):
    store_taxa(library.workspace, [{"label_key": "cyclops", "label": "cyclops", "sensitive": True}])
    library.move_files("cyclops", "class 7")

    with pytest.raises(UserError, match=r"'class 7' holds the images of 'cyclops'.*taxa rename"):
        library.build_dataset()


def test_champion_is_scored_in_the_new_classes_and_a_person_promotes_a_smaller_model(library):
    library.move_files("daphnia", "flea")
    library.move_files("dirt", "speck")
    for label in ("asterionella", "fragilaria", "cyclops"):
        shutil.rmtree(library.directory / label)
    workspace = replace(library.workspace, settings=Settings(retrain=RetrainSettings(unattended=True)))

    decision = retrain_model(workspace, "default", MANUAL_CAUSE, register_pond_challenger(workspace, []))

    assert decision.comparison.champion_accuracy == decision.comparison.challenger_accuracy == 1
    assert [result.label for result in decision.comparison.class_results] == ["flea", "speck"]
    assert decision.reason.endswith(
        "It has daphnia as flea, dirt as speck. It has no class for asterionella, cyclops, fragilaria."
    )

    finish_passed_decision(workspace, replace(decision, has_passed=True), run_backfill=None)
    assert get_champion(workspace).version == decision.champion


def test_champion_without_a_library_is_retrained_on_labels_but_keeps_its_frequent_classes(
    workspace, simulated_lake, fake_backend
):
    workspace = Workspace.open(workspace)
    TrainingRecords(workspace).save_origin(get_champion(workspace).version, {})
    names = {"daphnia": "flea", "dirt": "speck"}
    labels_by_path = {
        path: name for label, name in names.items() for path in (simulated_lake / "train" / label).iterdir()
    }
    classify_season(workspace, labels_by_path)
    store_true_labels(workspace, labels_by_path)
    store_predictions(workspace, "lake", [(None, "cyclops")] * 10)
    received_inputs = []

    decision = retrain_model(
        workspace, "default", SCHEDULE_CAUSE, register_pond_challenger(workspace, received_inputs)
    )

    [inputs] = received_inputs
    train_hashes, validation_hashes = (
        hash_files(example.path for example in examples) for examples in (inputs.train, inputs.validation)
    )
    assert train_hashes.isdisjoint(validation_hashes)
    assert train_hashes | validation_hashes == hash_files(labels_by_path)
    [row] = query_rows(workspace, "from decisions")
    assert row["test_images"] == row["only_challenger_right"] == len(validation_hashes)
    assert not decision.has_passed
    assert "no images of cyclops, and" in decision.reason
