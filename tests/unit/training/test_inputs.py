import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from infra.simulated_files import create_noise_image, encode_image
from taxastream.errors import UserError
from taxastream.training.dataset import build_dataset
from taxastream.training.inputs import read_examples, read_training_inputs
from taxastream.training.recipe import load_recipe


def test_a_csv_gives_the_same_examples_as_class_directories(simulated_lake, tmp_path):
    examples = read_examples(shutil.copytree(simulated_lake / "val", tmp_path / "val"))
    lines = [f"{example.label};val\\{example.label}\\{example.path.name}" for example in examples]
    csv_path = tmp_path / "labels.csv"
    csv_path.write_text("My labels\r\n\r\nLabel;File name\r\n" + "\r\n".join(lines), encoding="utf-8-sig")

    assert read_examples(csv_path) == examples


def test_a_csv_row_with_a_missing_file_is_reported_by_line_number(tmp_path):
    (tmp_path / "labels.csv").write_text("path,label\ngone.jpg,fox\n")

    with pytest.raises(UserError, match=r"labels.csv, line 2: there is no file"):
        read_examples(tmp_path / "labels.csv")


def test_a_csv_with_genus_and_epithet_gives_full_species_names(tmp_path):
    for name in "abc":
        create_noise_image().save(tmp_path / f"{name}.png")
    lines = ["path,genus,species", "a.png,Panthera,pardus", "b.png,Homo,Homo sapiens", "c.png,,blank"]
    (tmp_path / "labels.csv").write_text("\n".join(lines))

    labels = [example.label for example in read_examples(tmp_path / "labels.csv")]

    assert labels == ["Panthera pardus", "Homo sapiens", "blank"]


def test_leaked_and_undecodable_images_are_reported_and_excluded(simulated_lake, tmp_path, caplog):
    train_directory = shutil.copytree(simulated_lake / "val", tmp_path / "train")
    (train_directory / "dirt" / "broken.jpg").write_bytes(b"no")
    validation_class_directory = tmp_path / "val" / "DIRT"
    validation_class_directory.mkdir(parents=True)
    shutil.copy(next((simulated_lake / "val" / "dirt").iterdir()), validation_class_directory / "leak.jpg")
    (validation_class_directory / "unseen.jpg").write_bytes(encode_image(create_noise_image()))
    inputs = read_training_inputs([train_directory], validation_path=tmp_path / "val")

    dataset = build_dataset(inputs, load_recipe("quick"), tmp_path / "run")

    assert [dataset.examples[row].path.name for row in dataset.image_sets["validation"].rows] == [
        "unseen.jpg"
    ]
    assert len(dataset.image_sets["train"].rows) == 60
    assert "leak.jpg" in caplog.text
    assert "broken.jpg: not a JPEG" in caplog.text
    assert isinstance(dataset.image_sets["train"].map_pixels(64), np.memmap)


def test_undecodable_files_do_not_lower_the_decode_time_estimate(simulated_lake, tmp_path, monkeypatch):
    train_directory = shutil.copytree(simulated_lake / "val", tmp_path / "train")
    for index in range(60):
        (train_directory / "dirt" / f"broken-{index}.jpg").write_bytes(b"no")
    monotonic_times_s = iter([0, 6])
    monkeypatch.setattr(
        "taxastream.training.dataset.time", SimpleNamespace(monotonic=lambda: next(monotonic_times_s))
    )

    dataset = build_dataset(read_training_inputs([train_directory]), load_recipe("quick"), tmp_path / "run")

    assert dataset.decode_duration_s == pytest.approx(6 / 60)
