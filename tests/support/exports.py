"""Builds workspaces for the tests of exports and of the person filter, and reads exports back."""

import csv
import io
import json
import shutil
import zipfile
from datetime import UTC, datetime

import pytest

from infra.simulated_files import (
    create_noise_image,
    encode_image,
    write_camera_card,
    write_detector_file,
    write_ecotaxa_table,
    write_ifcb_bin,
)
from taxastream.catalog.taxa import store_taxa
from taxastream.core.workspace import Workspace
from taxastream.domain.records import ImageRecord, PersonLabel, SampleRecord
from taxastream.pipeline.local import classify_files
from taxastream.review.label_store import store_labels
from taxastream.storage.repositories.annotations import build_screening_rows
from tests.support.environment import get_sample_path
from tests.support.models import use_fake_backend
from tests.support.tables import append_rows, declare_deployment, query_rows, store_predictions, store_samples

DATASET_TOML = """title = "Ponds & ridges"
description = "Simulated."
license = "cc by 4.0"
sampling_design = "targeted"
capture_method = "activityDetection"
citation = "Field station (2024)"
[contact]
organization = "Field station"
[[creators]]
name = "Family, Given"
"""
RIDGE_FIELDS = {
    "latitude": "46.12345",
    "longitude": "-7.98765",
    "location": "Badger wood",
    "utc_offset": "+2",
    "start": "2024-05-01",
    "end": "2024-05-10",
}
# The test model has only plankton classes, so two of them represent mammals.
DEER = "daphnia"
FOX = "cyclops"
FORMULA_AUTHOR = "=cmd(),\n1"
SAMPLED_AT = datetime(2024, 5, 2, 9, tzinfo=UTC)
_NOISE_JPEG = encode_image(create_noise_image())


def write_dataset_file(workspace, content=DATASET_TOML):
    (workspace / "dataset.toml").write_text(content)


def classify_path(workspace, path, deployment_name=None):
    """Classify the files at `path` with the fake backend, and return the pipeline's metrics."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_fake_backend(monkeypatch)
        return classify_files(Workspace.open(workspace), [path], deployment_name)


def store_human_labels(workspace, labels_by_image_id):
    store_labels(Workspace.open(workspace), labels_by_image_id, "import")


def store_labels_by_source(workspace, labels_by_source_suffix, author=None):
    """Label each image whose `source`, without any .JPG, ends with a key."""
    labels_by_image_id = {}
    for row in query_rows(workspace, "SELECT image_id, source FROM predictions"):
        for suffix, label in labels_by_source_suffix.items():
            if row["source"].removesuffix(".JPG").endswith(suffix):
                labels_by_image_id[row["image_id"]] = [PersonLabel(label, author)]
    store_human_labels(workspace, labels_by_image_id)


def store_taxon(workspace, label, **columns):
    store_taxa(Workspace.open(workspace), [{"label_key": label.lower(), "label": label, **columns}])


def store_noise_images(workspace, image_ids):
    append_rows(workspace, "images", [{"image_id": image_id, "bytes": _NOISE_JPEG} for image_id in image_ids])


def store_predictions_with_images(workspace, deployment_name, images, **shared_columns):
    """Like `store_predictions`, with a stored picture for each."""
    image_ids = store_predictions(workspace, deployment_name, images, **shared_columns)
    store_noise_images(workspace, image_ids)
    return image_ids


def store_daily_frames(workspace, labels, **shared_columns):
    """Store a frame of the camera `ridge` for each label, at noon on consecutive days from 1 May."""
    frames = [(datetime(2024, 5, day, 12), label) for day, label in enumerate(labels, 1)]
    return store_predictions_with_images(workspace, "ridge", frames, instrument="camera", **shared_columns)


def store_net_sample(workspace, sample_id="net", labels=(DEER,), **sample_fields):
    """Store a sample of 2 m3 in the deployment `bay`, with an image for each label. Return their ids."""
    sample_fields = {"started_at": SAMPLED_AT, "instrument": "zooscan", "volume_ml": 2e6} | sample_fields
    store_samples(workspace, [SampleRecord("bay", sample_id, len(labels), **sample_fields)])
    images = [(SAMPLED_AT, label) for label in labels]
    return store_predictions_with_images(workspace, "bay", images, instrument="ecotaxa", sample_id=sample_id)


def store_detector_checks(workspace, screenings_by_image_id):
    """Record that a detector has checked each image, with its further screenings."""
    rows = []
    for image_id, screenings in screenings_by_image_id.items():
        rows += build_screening_rows(image_id, ImageRecord("ridge", "", b"", boxes=(), screenings=screenings))
    append_rows(workspace, "screenings", rows)


def build_field_workspace(template, directory):
    """Return a workspace with a net, an IFCB, a plankton camera, and a camera trap with a detector's boxes.

    The instruments' files are beside it in `directory`.
    """
    workspace = shutil.copytree(template, directory / "workspace")
    write_dataset_file(workspace)

    net_objects = [
        {"acq_id": "large", "acq_sub_part": 2},
        *[{"acq_id": "small", "acq_sub_part": 32}] * 3,
        {"acq_id": "all", "acq_sub_part": 4, "object_depth_min": 50, "object_depth_max": 100},
    ]
    net_table = write_ecotaxa_table(
        directory / "net",
        net_objects,
        sample_id="Secret bay",
        sample_tot_vol=2,
        object_lat=-43.21987,
        object_lon=-7.65432,
        object_depth_min=0,
        object_depth_max=50,
    )
    classify_path(workspace, net_table, "net")

    declare_deployment(workspace, "ifcb", latitude="58.5", longitude="11.25")
    write_ifcb_bin(directory / "bins")
    write_ifcb_bin(directory / "bins", "D20240502T100000_IFCB001", image_count=0)
    classify_path(workspace, directory / "bins", "ifcb")

    flow_fields = {"ml_per_frame": "0.5", "frames_per_s": "2", "start": "2024-05-01", "end": "2024-05-02"}
    declare_deployment(workspace, "raft", latitude="47.5", longitude="8.5", **flow_fields)
    raft_images = [("2024-05-01T10:00", label) for label in (DEER, DEER, FOX, "dirt")]
    store_predictions_with_images(workspace, "raft", raft_images)

    declare_deployment(workspace, "ridge", outages="2024-05-04", **RIDGE_FIELDS)
    # Each box is a category (1 animal, 2 person, 3 vehicle) and a score. The last frame is not in the file.
    boxes_by_time = {
        "02 10:00:00": [(1, 0.9), (1, 0.8)],
        "02 10:00:01": [(1, 0.9)],
        "02 12:00:00": [],
        "02 13:00:00": [(1, 0.9), (2, 0.8)],
        "06 10:00:00": [(3, 0.7)],
        "07 10:00:00": [(1, 0.6)],
    }
    exif_times = [f"2024:05:{time}" for time in [*boxes_by_time, "08 10:00:00"]]
    card = write_camera_card(directory / "cards" / "ridge", exif_times)
    boxes_by_file = {f"IMG{index}.JPG": boxes for index, boxes in enumerate(boxes_by_time.values())}
    write_detector_file(card / "md.json", boxes_by_file)
    classify_path(workspace, card, "ridge")

    labels = {"o0": DEER, "o1": "Bythotrephes", "IMG3": DEER, "IMG5": FOX, "IMG6": DEER}
    store_labels_by_source(workspace, labels, FORMULA_AUTHOR)
    store_taxon(workspace, DEER, scientific_name_id="urn:lsid:marinespecies.org:taxname:148370")
    return workspace


def read_csv_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_darwin_core_archive(path):
    """Return its events, occurrences and measurements by an independent reader, each joined to its event."""
    from dwca.read import DwCAReader

    rows_by_type = {"Event": [], "Occurrence": [], "ExtendedMeasurementOrFact": []}
    with DwCAReader(str(path)) as archive:
        assert not any(archive.orphaned_extension_rows().values())
        assert archive.metadata.findtext("dataset/title") == "Ponds & ridges"
        for event in archive:
            for row in (event, *event.extensions):
                values = {term.rpartition("/")[2]: value for term, value in (event.data | row.data).items()}
                rows_by_type[row.rowtype.rpartition("/")[2]].append(values)
    return tuple(rows_by_type.values())


def read_and_validate_camtrap_package(directory):
    """Return its deployments, media and observations, after validation against the standard's schemas."""
    import frictionless
    import jsonschema

    schema_directory = get_sample_path("formats/camtrap_dp/schemas_1.0.2")
    descriptor = json.loads((directory / "datapackage.json").read_text())
    profile = json.loads((schema_directory / "camtrap-dp-profile.json").read_text())
    # These two references are remote.
    del profile["allOf"][0]
    del profile["allOf"][0]["properties"]["spatial"]["$ref"]
    jsonschema.validate(descriptor, profile)

    resources = []
    for resource in descriptor["resources"]:
        schema = json.loads((schema_directory / resource["schema"].rpartition("/")[2]).read_text())
        resources.append({"name": resource["name"], "path": resource["path"], "schema": schema})
    package = frictionless.Package({"resources": resources}, basepath=str(directory))
    assert package.validate().flatten(["rowNumber", "fieldName", "note"]) == []
    return [[row.to_dict() for row in resource.read_rows()] for resource in package.resources]


def read_ecotaxa_rows(zip_or_directory):
    root = zip_or_directory if zip_or_directory.is_dir() else zipfile.Path(zip_or_directory)
    content = (root / "ecotaxa_taxastream.tsv").read_bytes()
    assert content.startswith(b"\xef\xbb\xbf")
    type_markers, *rows = csv.DictReader(io.StringIO(content.decode("utf-8-sig")), delimiter="\t")
    assert (type_markers["object_lat"], type_markers["object_date"]) == ("[f]", "[t]")
    return rows


def read_zip_names_and_contents(path):
    """Return all of a zip's file names and uncompressed contents as one byte string, to search in."""
    with zipfile.ZipFile(path) as archive:
        return b"".join(name.encode() + archive.read(name) for name in archive.namelist())
