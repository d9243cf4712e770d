"""Labels, screenings and times in simulated Camtrap DP packages."""

import csv
import json
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from infra.simulated_files import write_camera_card
from taxastream.domain.records import UNREAD_VIDEO_REASON, ImageRecord, SampleRecord, Screening
from taxastream.errors import UserError
from taxastream.sources.scanner import InputScanner
from tests.support.sources import read_paths

# It covers the first two frames.
EVENT = {
    "observationLevel": "event",
    "eventStart": "2024-05-03T06:10:00Z",
    "eventEnd": "2024-05-03T06:10:01Z",
}
DEER = {"scientificName": "Cervus elaphus"}


def write_csv_rows(file, rows):
    columns = dict.fromkeys(["deploymentID", *(column for row in rows for column in row)])
    with file.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, list(columns))
        writer.writeheader()
        writer.writerows(rows)


def write_package(directory, observation_rows=(), media_rows=({},), exif_time=None, **deployment_columns):
    """Write one deployment with frames a second apart. The given cells override the defaults."""
    write_camera_card(directory / "media", [exif_time] * len(media_rows))
    rows_by_table = {
        "deployments": [
            {
                "deploymentID": "ridge",
                "latitude": 34.5,
                "longitude": -111,
                "deploymentStart": "2024-05-01T07:00:00Z",
                "deploymentEnd": "2024-05-11T07:00:00Z",
                **deployment_columns,
            }
        ],
        "media": [
            {
                "mediaID": f"m{index}",
                "deploymentID": "ridge",
                "timestamp": f"2024-05-03T06:10:0{index}Z",
                "filePath": f"media/IMG{index}.JPG",
                "filePublic": "true",
                **row,
            }
            for index, row in enumerate(media_rows)
        ],
        "observations": [
            {"deploymentID": "ridge", "observationType": "animal", "classificationMethod": "human", **row}
            for row in observation_rows
        ],
    }
    for table_name, rows in rows_by_table.items():
        write_csv_rows(directory / f"{table_name}.csv", rows)
    resources = [{"name": table_name, "path": f"{table_name}.csv"} for table_name in rows_by_table]
    (directory / "datapackage.json").write_text(json.dumps({"resources": resources}))
    return directory


def test_privacy_marks_become_screenings(tmp_path):
    human_by_machine = {"observationType": "human", "classificationMethod": "machine"}
    observation_rows = [
        {"mediaID": "m1", **DEER},
        {"mediaID": "m1", "classificationProbability": 0.98, **human_by_machine},
        {"mediaID": "m2", "observationType": "unclassified", "cameraSetupType": "setup"},
        {"mediaID": "m3", **DEER},
    ]
    media_rows = [{"filePublic": "FALSE"}, {}, {}, {}]
    [sample], records = read_paths(
        write_package(tmp_path, observation_rows, media_rows, coordinateUncertainty=7900)
    )
    assert sample.coordinate_uncertainty_m == 7900
    assert [record.screenings for record in records] == [
        (Screening("restricted", "package"),),
        (Screening("person", "package", 0.98),),
        (Screening("person", "package"),),
        (),
    ]
    assert [label.label for label in records[1].labels] == ["Cervus elaphus"]


def test_person_in_event_screens_frames_with_other_labels(tmp_path):
    observation_rows = [{"mediaID": "m0", **DEER}, {**EVENT, "observationType": "human"}]
    _, records = read_paths(write_package(tmp_path, observation_rows, [{}] * 3))
    assert [len(record.screenings) for record in records] == [1, 1, 0]


def test_event_counts_are_summed_and_event_labels_are_inferred(tmp_path):
    observation_rows = [EVENT | DEER | {"count": 9}, EVENT | DEER | {"count": 3}, {"mediaID": "m2", **DEER}]
    _, records = read_paths(write_package(tmp_path, observation_rows, [{}] * 3))
    labels = [label for record in records for label in record.labels]
    assert [label.individual_count for label in labels] == [12, 12, None]
    assert [label.is_inferred for label in labels] == [True, True, False]


@pytest.mark.parametrize(
    ("exif_time", "expected_offset_h"),
    [("2024:05:02 23:10:00", -7), ("2024:05:03 11:10:00", 0), ("2024:05:02 23:17:00", 0), (None, 0)],
    ids=["local clock", "impossible at this longitude", "drifted clock", "no clock"],
)
def test_utc_package_gets_offset_from_camera_clock(tmp_path, exif_time, expected_offset_h):
    [sample], _ = read_paths(write_package(tmp_path, exif_time=exif_time))
    assert sample.started_at == datetime(2024, 5, 1, 7, tzinfo=UTC)
    assert sample.started_at.utcoffset() == timedelta(hours=expected_offset_h)


def test_naive_times_stay_local_and_match_their_events(tmp_path):
    event = {"observationLevel": "event", "eventStart": "13/05/2024 21:30", "eventEnd": "13/05/2024 21:31"}
    _, [record] = read_paths(write_package(tmp_path, [event | DEER], [{"timestamp": "2024-05-13T21:30:00"}]))
    assert record.time == datetime(2024, 5, 13, 21, 30)
    assert len(record.labels) == 1


def test_zipped_package_skips_plots_and_rejects_clips(tmp_path):
    package = write_package(tmp_path / "package", media_rows=[{}, {"filePath": "media/clip.MP4"}])
    (package / "media" / "IMG1.JPG").rename(package / "media" / "clip.MP4")
    write_camera_card(package / "positioning_plots" / "ridge", [None], seed=1)
    archive_path = Path(shutil.make_archive(tmp_path / "export", "zip", package))
    scanner = InputScanner()
    sample, frame, clip = scanner.read_records(scanner.scan_paths([archive_path]), deployment=None)
    assert (type(sample), sample.expected_images) == (SampleRecord, 2)
    assert (type(frame), frame.deployment) == (ImageRecord, "ridge")
    assert (clip.reason, clip.deployment) == (UNREAD_VIDEO_REASON, "ridge")


def test_newer_format_version_is_rejected(tmp_path):
    descriptor_path = tmp_path / "datapackage.json"
    descriptor_path.write_text('{"profile": "https://example.org/camtrap-dp/2.0/camtrap-dp-profile.json"}')
    with pytest.raises(UserError, match=r"has format.* 2.*Upgrade"):
        read_paths(descriptor_path)
