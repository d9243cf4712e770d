import io
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import taxastream
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.evaluation.results import evaluate_examples
from taxastream.inference.cascade import Cascade
from taxastream.models.registry import ModelRegistry
from taxastream.storage.repositories.taxon_changes import read_taxon_names
from taxastream.training.inputs import read_examples
from tests.support.commands import invoke_command, read_command_rows
from tests.support.tables import query_rows

pytestmark = pytest.mark.usefixtures("fake_backend")


@pytest.fixture(scope="module")
def image_paths(simulated_lake):
    return sorted((simulated_lake / "val").glob("*/*"))


def list_files(directory):
    return sorted(directory.rglob("*"))


def test_predict_stores_nothing_and_equals_classify(workspace, simulated_lake):
    files_before = list_files(workspace)

    rows = read_command_rows(workspace, "predict", simulated_lake / "val")

    assert list_files(workspace) == files_before
    invoke_command(workspace, "classify", simulated_lake / "val", "--deployment", "lake")
    query = "SELECT source, label, confidence, agreement FROM predictions ORDER BY source"
    assert rows == query_rows(workspace, query)


def test_every_kind_of_input_gives_the_result_of_the_file(workspace, image_paths):
    predictor = taxastream.load_model(str(workspace))
    path = image_paths[0]
    image = Image.open(path)
    rotated_png = io.BytesIO()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(rotated_png, "PNG", exif=exif)
    pixels = np.asarray(image)
    inputs = [
        path,
        str(path),
        image,
        path.read_bytes(),
        pixels,
        image.convert("RGBA"),
        Image.open(rotated_png),
        io.BytesIO(path.read_bytes()),
    ]

    table = predictor.predict(iter(inputs))

    [expected_row] = predictor.predict(path).drop_columns("source").to_pylist()
    assert expected_row["label"] == path.parent.name
    assert table["source"].to_pylist() == [str(path)] * 3 + [None] * 5
    assert table.drop_columns("source").to_pylist() == [pytest.approx(expected_row, abs=1e-5)] * len(inputs)
    inputs[-1].seek(0)
    assert [len(predictor.predict(single_input)) for single_input in inputs] == [1] * len(inputs)
    assert len(predictor.predict(np.stack([pixels] * 3))) == 3
    assert predictor.predict([]).schema == table.schema


def test_a_bad_image_is_named_and_keeps_its_row(workspace, image_paths, tmp_path, caplog):
    truncated_path = tmp_path / "truncated.jpg"
    truncated_path.write_bytes(image_paths[0].read_bytes()[:700])
    inputs = [truncated_path, image_paths[0], tmp_path / "absent.jpg", np.zeros((8, 8, 3)), image_paths[-1]]
    predictor = taxastream.load_model(workspace)

    table = predictor.predict(inputs)

    expected_labels = [None, image_paths[0].parent.name, None, None, image_paths[-1].parent.name]
    assert table["label"].to_pylist() == expected_labels
    for message in ("truncated.jpg: the image is damaged", "absent.jpg: the file", "index 3: the array has"):
        assert message in caplog.text
    probabilities = predictor.predict_probabilities(inputs)
    assert np.isnan(probabilities).all(axis=1).tolist() == [label is None for label in expected_labels]
    assert predictor.labels[probabilities[4].argmax()] == expected_labels[4]
    invoke_command(workspace, "predict", truncated_path, should_succeed=False)


def test_a_detector_file_decides_the_label_and_must_be_readable(workspace, image_paths, tmp_path):
    directory = tmp_path / "frames"
    directory.mkdir()
    image_paths[0].copy(directory / "a.jpg")
    detector_text = (
        '{"detection_categories": {"1": "animal"}, "images": [{"file": "a.jpg", "detections": []}]}'
    )
    (directory / "md.json").write_text(detector_text)
    predictor = taxastream.load_model(workspace)
    assert predictor.predict(directory)["label"].to_pylist() == ["empty"]

    (directory / "md.json").write_text(detector_text[:-1])

    with pytest.raises(UserError, match=r"md\.json is not valid JSON"):
        predictor.predict(directory)


def test_renamed_and_merged_taxa_apply_to_predict_and_evaluate(workspace, image_paths, tmp_path):
    first_label, last_label = image_paths[0].parent.name, image_paths[-1].parent.name
    invoke_command(workspace, "taxa", "merge", first_label, last_label, "--into", "joined")
    (tmp_path / "labels.csv").write_text(
        f"path,label\n{image_paths[0]},joined\n{image_paths[-1]},{first_label}\n"
    )

    table = taxastream.load_model(workspace).predict([image_paths[0], image_paths[-1]])

    opened_workspace = Workspace.open(workspace)
    cascade = Cascade(ModelRegistry(opened_workspace).get_current_model("default"), opened_workspace)
    rename_label = read_taxon_names(opened_workspace).get_current_name
    evaluation = evaluate_examples(cascade, read_examples(tmp_path / "labels.csv"), rename_label)
    assert table["label"].to_pylist() == ["joined", "joined"]
    assert evaluation.is_correct.tolist() == [True, True]


def test_wrong_arguments_name_the_cause(workspace, image_paths, tmp_path):
    with pytest.raises(UserError, match="no workspace or model file at"):
        taxastream.load_model(tmp_path / "absent.taxastream")
    with pytest.raises(UserError, match="No model named 'default'"):
        taxastream.load_model(tmp_path)
    with pytest.raises(UserError, match="a value of type int"):
        taxastream.load_model(workspace).predict(3)
    result = invoke_command(workspace, "predict", image_paths[0], "--model", "a.zip", should_succeed=False)
    assert "neither a file nor a model's name" in result.stderr


def test_importing_the_package_loads_no_library_and_gives_its_version():
    code = "import sys, taxastream; print(taxastream.__version__, {'numpy', 'pydantic'} & set(sys.modules))"

    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout

    project = tomllib.loads((Path(taxastream.__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert output.split() == [project["version"], "set()"]
