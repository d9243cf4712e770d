"""An imported label reaches only the image that it names, and only a person's is stored."""

import json
from datetime import datetime, timedelta

import pytest

from taxastream.catalog.taxa import load_workspace_resolver
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.review.label_import import import_labels
from tests.support.console import copy_empty_tables, store_image_labels
from tests.support.tables import declare_deployment, query_rows, store_predictions

FIRST_FRAME_TIME = datetime(2024, 5, 2, 6, 10, 7)
WILDLIFE_INSIGHTS_HEADER = (
    "deployment_id,image_id,filename,is_blank,identified_by,class,order,family,genus,species,common_name,"
    "timestamp,number_of_objects"
)


@pytest.fixture
def workspace(workspace, build_cached_fixture):
    return copy_empty_tables(workspace, build_cached_fixture)


def store_numbered_frames(workspace, deployment, offsets_s, directory=None):
    """Store /cards/DIRECTORY/1.JPG, 2.JPG and so on, at `offsets_s` from FIRST_FRAME_TIME."""
    frames = []
    for number, offset_s in enumerate(offsets_s, start=1):
        source = f"/cards/{directory or deployment}/{number}.JPG"
        frames.append((FIRST_FRAME_TIME + timedelta(seconds=offset_s), "dirt", {"source": source}))
    return store_predictions(workspace, deployment, frames, instrument="camera")


def import_csv_lines(workspace, *lines, **options):
    path = workspace / "labels.csv"
    path.write_text("\n".join(lines))
    return import_labels(Workspace.open(workspace), path, **options)


def read_frame_labels(workspace, columns="labels.label"):
    """Return sorted tuples of a frame's name, such as "north/1", and `columns` of its current labels."""
    query = f"""SELECT regexp_extract(source, '/cards/(.*).JPG', 1) AS frame, {columns}
                FROM current_labels labels JOIN predictions USING (image_id) ORDER BY ALL"""
    return [tuple(row.values()) for row in query_rows(workspace, query)]


@pytest.mark.parametrize(
    "lines",
    [
        ["RootFolder,File,RelativePath,Species", "cards,1.JPG,north,fox", "cards,1.JPG,south,badger"],
        ["Station,Species,Directory,FileName", "north,fox,D:/a/b,1.JPG", "south,badger,D:/a/c,1.JPG"],
        ["File,RelativePath,Species", r"1.JPG,2024\north\DCIM,fox", r"1.JPG,2024\south\DCIM,badger"],
        [
            "File,RelativePath,DateTime,Species",
            f"1.JPG,A,{FIRST_FRAME_TIME},fox",
            "1.JPG,B,05/02/2024 07:10,badger",
        ],
    ],
    ids=["path", "station", "directory", "time"],
)
def test_frames_with_one_file_name_get_the_species_of_their_own_camera(workspace, lines):
    store_numbered_frames(workspace, "north", [0])
    store_numbered_frames(workspace, "south", [3601])

    assert import_csv_lines(workspace, *lines, deployment="north") == (1, 1)
    assert read_frame_labels(workspace) == [("north/1", "fox")]
    assert import_csv_lines(workspace, *lines) == (2, 1)
    assert read_frame_labels(workspace) == [("north/1", "fox"), ("south/1", "badger")]


@pytest.mark.parametrize(
    "unstored_frame_cells",
    [
        f"1.JPG,south,{FIRST_FRAME_TIME},",  # A time-lapse camera that is not loaded.
        "1.JPG,card2,2024-06-01 10:00:00,north",
        "1.JPG,100RECNX,2024-06-01 10:00:00,",
        "1.JPG,,,south",
    ],
)
def test_row_of_an_unstored_frame_labels_no_other_frame(workspace, caplog, unstored_frame_cells):
    store_numbered_frames(workspace, "north", [0])

    import_csv_lines(
        workspace,
        "File,RelativePath,DateTime,Station,Species",
        f"1.JPG,north,{FIRST_FRAME_TIME},,fox",
        f"{unstored_frame_cells},elk",
    )

    assert read_frame_labels(workspace) == [("north/1", "fox")]
    assert "line 3" in caplog.text


def test_exported_id_without_its_deployment_hash_finds_the_image(workspace):
    _, image_id = store_numbered_frames(workspace, "north", [0, 0])

    import_csv_lines(workspace, "image_id,label", f"{image_id.rpartition('-')[0]},fox")

    assert read_frame_labels(workspace) == [("north/2", "fox")]


def test_station_may_be_the_location_of_several_deployments(workspace):
    for name, offset_s in (("spring", 0), ("autumn", 10**7)):
        declare_deployment(workspace, name, location="Ridge", utc_offset="+01:00")
        store_numbered_frames(workspace, name, [offset_s])

    import_csv_lines(
        workspace,
        "Station,Species,DateTimeOriginal,Directory,FileName",
        f"ridge,fox,{FIRST_FRAME_TIME},X:/a,1.JPG",
    )

    assert read_frame_labels(workspace) == [("spring/1", "fox")]


def test_record_covers_its_event_but_not_the_frames_of_other_events(workspace):
    image_ids = store_numbered_frames(workspace, "north", [0, 1, 100, 101, 600, 601, 602, 90_000, 99_000])
    store_image_labels(workspace, image_ids[5], "empty")
    lines = [
        "Station,Species,FileName,n_images",
        "north,fox,1.JPG,4",
        "north,badger,3.JPG,2",
        "north,fox,8.JPG,2",
    ]

    assert import_csv_lines(workspace, *lines) == (6, 6)
    assert import_csv_lines(workspace, *lines) == (6, 0)
    assert read_frame_labels(workspace, "labels.label, is_inferred") == [
        ("north/1", "fox", False),
        ("north/2", "fox", True),
        ("north/3", "badger", False),
        ("north/4", "badger", True),
        ("north/5", "fox", True),
        ("north/6", "empty", False),
        ("north/8", "fox", False),
    ]


def test_record_without_an_image_count_covers_its_burst(workspace):
    store_numbered_frames(workspace, "north", [0, 2, 500])

    import_csv_lines(workspace, "Station,Species,delta.time.secs,FileName", "north,fox,0,1.JPG")

    assert read_frame_labels(workspace) == [("north/1", "fox"), ("north/2", "fox")]


def test_wildlife_insights_rows_give_binomials_higher_taxa_and_blanks(workspace):
    store_numbered_frames(workspace, "ridge", [0] * 6)
    row_templates = [
        "1.JPG,0,Ana,Mammalia,Carnivora,Felidae,Panthera,pardus,Leopard,{time},2",
        "2.JPG,0,Ana,Mammalia,Primates,Hominidae,Homo,sapiens,Human,{time},1",
        "3.JPG,1.0,Ana,,,,,,,{time},1",
        "4.JPG,0,Ana,Mammalia,Rodentia,,,,Rodent,{time},1",
        "5.JPG,0,Ana,,,,,,Vehicle,{time},1",
        "6.JPG,0,Computer vision,Mammalia,Primates,Hominidae,Homo,sapiens,Human,{time},1",
    ]
    lines = [
        f"ridge,uuid-{index},{template.format(time=FIRST_FRAME_TIME)}"
        for index, template in enumerate(row_templates)
    ]

    assert import_csv_lines(workspace, WILDLIFE_INSIGHTS_HEADER, *lines) == (5, 5)

    assert read_frame_labels(workspace, "labels.label, individual_count, labelled_by") == [
        ("ridge/1", "Panthera pardus", 2, "Ana"),
        ("ridge/2", "Homo sapiens", 1, "Ana"),
        ("ridge/3", "empty", None, "Ana"),
        ("ridge/4", "Rodentia", 1, "Ana"),
        ("ridge/5", "Vehicle", 1, "Ana"),
    ]
    screenings = query_rows(
        workspace, "SELECT source, result FROM screenings JOIN predictions USING (image_id)"
    )
    assert screenings == [{"source": "/cards/ridge/6.JPG", "result": "person"}]
    leopard = load_workspace_resolver(Workspace.open(workspace)).resolve_label(None, "Panthera pardus")
    assert leopard.attributes["scientific_name"] == "Panthera pardus"


def test_identification_of_a_sequence_is_inferred_for_its_images(workspace):
    store_numbered_frames(workspace, "ridge", [0, 1, 500])
    lines = ["ridge,s1,1.JPG,0,Lynx,lynx", "ridge,s1,2.JPG,0,Lynx,lynx", "ridge,s2,3.JPG,0,Lynx,lynx"]

    import_csv_lines(workspace, "deployment_id,sequence_id,filename,is_blank,genus,species", *lines)

    expected_rows = [("ridge/1", True), ("ridge/2", True), ("ridge/3", False)]
    assert read_frame_labels(workspace, "is_inferred") == expected_rows


def test_machine_rows_are_not_stored_as_labels(workspace):
    store_numbered_frames(workspace, "north", [0, 500])
    with pytest.raises(UserError, match="holds no label that a person has given"):
        import_csv_lines(
            workspace, "path,label,confidence", "1.JPG,fox,0.93", "2.JPG,fox,1", default_author="Ana"
        )

    import_csv_lines(
        workspace,
        "absolute_path,relative_path,label,confidence,human_verified,bbox_left",
        "D:/survey,north/1.JPG,deer,0.9,True,10",
        "D:/survey,north/1.JPG,deer,0.8,True,50",
        "D:/survey,north/2.JPG,fox,0.99,False,10",
    )

    assert read_frame_labels(workspace, "labels.label, individual_count") == [("north/1", "deer", 2)]


def test_individual_counts_are_stored_summed_and_corrected(workspace):
    store_numbered_frames(workspace, "north", [0, 500])
    header = "path,label,count,sex"

    import_csv_lines(
        workspace, header, "1.JPG,deer,3,f", "1.JPG,deer,3,f", "1.JPG,Deer,1.0,m", "2.JPG,fox,0,"
    )
    assert read_frame_labels(workspace, "individual_count") == [("north/1", 4), ("north/2", None)]

    assert import_csv_lines(workspace, header, "2.JPG,fox,2,") == (1, 1)
    assert import_csv_lines(workspace, "path,label", "2.JPG,fox") == (1, 0)
    assert read_frame_labels(workspace, "individual_count") == [("north/1", 4), ("north/2", 2)]

    with pytest.raises(UserError, match=r"line 2: the count '2\.5' is not a non-negative integer"):
        import_csv_lines(workspace, header, "1.JPG,deer,2.5,")


def test_outdated_label_is_not_reported_as_stored(workspace, caplog):
    first_id, _ = store_numbered_frames(workspace, "north", [0, 500])
    store_image_labels(workspace, first_id, "hare", author="Ana")
    lines = ["path,label,labelled_at", "1.JPG,fox,2024-06-01", "2.JPG,fox,2024-06-01"]

    with pytest.raises(UserError, match=r"takes effect.*stays hare, by Ana"):
        import_csv_lines(workspace, *lines[:2])
    assert import_csv_lines(workspace, *lines) == (1, 1)
    assert "stays hare" in caplog.text


def write_camtrap_package(directory, lines_by_table):
    directory.mkdir()
    for name, lines in lines_by_table.items():
        (directory / f"{name}.csv").write_text("\n".join(lines))
    resources = [{"name": name, "path": f"{name}.csv"} for name in lines_by_table]
    (directory / "datapackage.json").write_text(json.dumps({"resources": resources}))


def test_package_with_remote_media_labels_the_stored_originals(workspace, tmp_path):
    declare_deployment(workspace, "ridge", utc_offset="+01:00")
    store_numbered_frames(workspace, "ridge", [0, 500, 1000])
    store_numbered_frames(workspace, "valley", [0])
    lines_by_table = {
        "deployments": ["deploymentID", "ridge"],
        "media": [
            "mediaID,deploymentID,timestamp,filePath,filePublic,fileName,fileMediatype",
            "m1,ridge,2024-05-02T05:10:07Z,https://example.org/1,true,1.JPG,image/jpeg",
            "m2,ridge,2024-05-02T05:18:27Z,https://example.org/2,false,20240601120000-2.JPG,image/jpeg",
            "m3,ridge,2024-05-02T05:26:47Z,https://example.org/3,true,3.JPG,image/jpeg",
        ],
        "observations": [
            "deploymentID,mediaID,observationLevel,observationType,scientificName,count,classificationMethod",
            "ridge,m1,media,animal,Vulpes vulpes,2,human",
            "ridge,m2,media,animal,Meles meles,1,human",
            "ridge,m3,media,animal,Lynx lynx,1,machine",
        ],
    }
    package_directory = tmp_path / "package"
    write_camtrap_package(package_directory, lines_by_table)

    assert import_labels(Workspace.open(workspace), package_directory) == (2, 2)
    assert import_labels(Workspace.open(workspace), package_directory / "observations.csv") == (2, 0)

    expected_rows = [("ridge/1", "Vulpes vulpes", 2), ("ridge/2", "Meles meles", 1)]
    assert read_frame_labels(workspace, "labels.label, individual_count") == expected_rows
    assert query_rows(workspace, "SELECT result FROM screenings") == [{"result": "restricted"}]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("File,RelativePath,Species", r"1.JPG,north\Cam2,badger"),
        ("File,RelativePath,Species", r"1.JPG,north\2021-06,badger"),
        ("File,RelativePath,Species", r"1.JPG,north\Cam1\101RECNX,badger"),
        ("FileName,Station,Species,DateTimeOriginal", "1.JPG,south,badger,2024-07-01 10:00:00"),
    ],
)
def test_other_directory_or_time_rules_out_a_frame_with_the_same_file_name(workspace, header, row):
    store_numbered_frames(workspace, "north", [0], directory="north/Cam1/100RECNX")

    with pytest.raises(UserError, match="None of the images"):
        import_csv_lines(workspace, header, row)


def test_person_flag_is_stored_as_evidence_and_an_inexact_count_is_dropped(workspace):
    store_numbered_frames(workspace, "north", [0])

    import_csv_lines(workspace, "path,species,person,count,reviewer", "1.JPG,dog,true,10+,ML")

    assert read_frame_labels(workspace, "labels.label, individual_count") == [("north/1", "dog", None)]
    assert query_rows(workspace, "SELECT result FROM screenings") == [{"result": "person"}]
