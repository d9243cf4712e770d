import shutil
import zipfile

import numpy as np
import onnx
import pytest

from tests.support.commands import invoke_command, read_command_rows
from tests.support.foreign_models import (
    LABELS,
    build_onnx_classifier,
    import_model,
    predict_probabilities,
    read_import_error,
    run_sparrow_engine,
    write_sparrow_bundle,
)

_SHORTER_SIDE = {"resize_mode": "shorter_side", "resize_size": [35, 35], "center_crop": True}
_PREPROCESSING_CASES = {
    "resize": {},
    "nearest-raw": {"interpolation": "nearest", "normalization": "none"},
    "opencv-bgr": {"interpolation": "cv2_bilinear", "channel_order": "bgr", "normalization": "imagenet"},
    "letterbox": {"method": "letterbox"},
    "letterbox-padded": {"method": "letterbox", "normalization": "imagenet", "pad_value": 0.0},
    "shorter-side": {"method": "resize_crop", "interpolation": "bicubic", **_SHORTER_SIDE},
    "square": {"method": "resize_crop", "pre_crop_square": True, "interpolation": "lanczos"},
    "exact-crop": {"method": "resize_crop", "resize_size": [39, 29], "center_crop": True},
}


@pytest.mark.parametrize("case", _PREPROCESSING_CASES)
def test_imported_and_reexported_bundles_equal_sparrow_engine(case, real_images, empty_workspace, tmp_path):
    preprocessing = _PREPROCESSING_CASES[case]
    graph = build_onnx_classifier(input_gain=1 / 255 if preprocessing.get("normalization") == "none" else 1)
    bundle = write_sparrow_bundle(tmp_path / "zoo" / "mammals", graph, preprocessing=preprocessing)
    expected_probabilities = run_sparrow_engine(bundle, real_images, LABELS)

    import_model(empty_workspace, bundle)
    invoke_command(
        empty_workspace, "models", "export", "current", tmp_path / "out" / "copy", "--format", "onnx"
    )

    np.testing.assert_allclose(
        predict_probabilities(empty_workspace, real_images), expected_probabilities, atol=1e-3
    )
    reexported_probabilities = run_sparrow_engine(tmp_path / "out" / "copy", real_images, LABELS)
    np.testing.assert_allclose(reexported_probabilities, expected_probabilities, atol=1e-3)


@pytest.mark.parametrize(
    ("label_format", "line_format"),
    [("index_name_csv", "{index},{name}"), ("name_index_csv", "{name},{index}")],
)
def test_zipped_sigmoid_bundle_with_indexed_labels_equals_sparrow_engine(
    label_format, line_format, real_images, empty_workspace, tmp_path
):
    lines = [line_format.format(index=index, name=LABELS[index]) for index in (3, 0, 4, 1, 2)]
    bundle = write_sparrow_bundle(
        tmp_path / "zoo" / "mammals",
        labels_text="\r\n".join(lines),
        model={"license": "CC-BY-NC-4.0"},
        labels={"format": label_format},
        postprocessing={"method": "sigmoid", "confidence_threshold": 0.0},
    )
    expected_probabilities = run_sparrow_engine(bundle, real_images, LABELS)

    import_model(empty_workspace, shutil.make_archive(tmp_path / "download", "zip", bundle.parent))
    invoke_command(empty_workspace, "models", "export", "current", tmp_path / "copy.zip", "--format", "onnx")

    np.testing.assert_allclose(
        predict_probabilities(empty_workspace, real_images), expected_probabilities, atol=1e-3
    )
    [listing] = read_command_rows(empty_workspace, "models", "list")
    assert (listing["source"], listing["license"], listing["accuracy"]) == ("mammals", "CC-BY-NC-4.0", None)
    shutil.unpack_archive(tmp_path / "copy.zip", tmp_path / "out")
    assert "CC-BY-NC-4.0" in (tmp_path / "out" / "copy" / "manifest.toml").read_text()
    reexported_probabilities = run_sparrow_engine(tmp_path / "out" / "copy", real_images, LABELS)
    np.testing.assert_allclose(reexported_probabilities, expected_probabilities, atol=1e-3)


@pytest.mark.parametrize(
    ("bundle_options", "expected_message"),
    [
        ({"postprocessing": {"method": "yolo_e2e"}}, "is a detector"),
        ({"postprocessing": {"method": "embedding"}}, "is a backbone"),
        ({"preprocessing": {"method": "raw_audio"}}, "is an audio model"),
        ({"preprocessing": {"normalization": "clip"}}, "preprocessing.normalization"),
        ({"preprocessing": {"gamma": 2.2}}, "preprocessing.gamma: not a known name"),
        ({"preprocessing": {"input_size": [24, 32]}}, "the graph's input has the shape"),
        ({"preprocessing": {"method": "resize_crop", "resize_size": [40, 40]}}, "center_crop = true"),
        ({"model": {"onnx_sha256": "0" * 64}}, "does not match its onnx_sha256"),
        ({"model": {"file": "absent.onnx"}}, "lacks absent.onnx"),
        ({"labels": {"file": "../classes.txt"}}, "outside the bundle"),
        ({"labels_text": "boar\ndeer"}, "5 outputs, but 2 labels"),
        ({"labels_text": "boar\ndeer\nfox\nDeer\nlynx"}, "Outputs 1 and 3"),
        ({"labels_text": "1,a\n2,b\n3,c\n4,d\n5,e", "labels": {"format": "index_name_csv"}}, "for index 0"),
    ],
)
def test_unusable_bundle_is_refused(bundle_options, expected_message, labels_path, empty_workspace, tmp_path):
    bundle = write_sparrow_bundle(tmp_path / "mammals", **bundle_options)

    assert expected_message in read_import_error(empty_workspace, bundle)


def test_zip_entry_outside_the_bundle_is_refused(empty_workspace, tmp_path):
    with zipfile.ZipFile(tmp_path / "bundle.zip", "w") as archive:
        archive.writestr("../manifest.toml", "")

    assert "a path outside the archive" in read_import_error(empty_workspace, tmp_path / "bundle.zip")


def test_external_data_is_inlined_only_from_inside_the_bundle(real_images, empty_workspace, tmp_path):
    bundle = write_sparrow_bundle(tmp_path / "zoo" / "mammals")
    graph_path = bundle / "model.onnx"
    onnx.save(build_onnx_classifier(), graph_path, save_as_external_data=True, location="weights.data")
    expected_probabilities = run_sparrow_engine(bundle, real_images, LABELS)
    import_model(tmp_path / "other", bundle)
    (bundle / "weights.data").rename(bundle.parent / "weights.data")
    graph = onnx.load(graph_path, load_external_data=False)
    graph.graph.initializer[0].external_data[0].value = "../weights.data"
    graph_path.write_bytes(graph.SerializeToString())

    assert "outside its directory" in read_import_error(empty_workspace, bundle)
    probabilities = predict_probabilities(tmp_path / "other", real_images)
    np.testing.assert_allclose(probabilities, expected_probabilities, atol=1e-3)


def test_speciesnet_labels_give_lineages_that_a_taxonomy_file_overrides(empty_workspace, tmp_path):
    taxa = [
        "mammalia;carnivora;felidae;lynx;rufus;bobcat",
        "mammalia;carnivora;canidae;vulpes;;vulpes species",
        "aves;;;;;bird",
        "mammalia;primates;hominidae;homo;sapiens;human",
        ";;;;;blank",
    ]
    lines = [f"{index:08}-0000-4000-8000-000000000000;{taxon}" for index, taxon in enumerate(taxa)]
    bundle = write_sparrow_bundle(tmp_path / "speciesnet", labels_text="\n".join(lines))
    (tmp_path / "taxonomy.csv").write_text("label,class,order\nbird,Aves,Galliformes\n")

    manifest = import_model(empty_workspace, bundle, "--taxonomy", tmp_path / "taxonomy.csv").manifest

    assert manifest.labels == ["bobcat", "vulpes species", "bird", "human", "blank"]
    assert manifest.lineages["bobcat"] == (
        *("Animalia", "Chordata", "Mammalia", "Carnivora", "Felidae", "Lynx", "Lynx rufus"),
    )
    assert manifest.lineages["bird"][2:4] == ("Aves", "Galliformes")
    assert "blank" not in manifest.lineages
