"""Sheets of training images, taxa and labels, as users write them."""

import pytest

from infra.simulated_files import write_ecotaxa_table
from taxastream.catalog.taxa import has_taxon_attributes, import_taxa
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.review.label_import import import_labels
from taxastream.training.inputs import read_examples
from tests.support.tables import query_rows, store_predictions


def test_a_training_list_from_windows_is_labelled_by_its_finest_rank(tmp_path):
    image_directory = tmp_path / "é" / "Fore\u0302t"
    image_directory.mkdir(parents=True)
    (image_directory / "a.jpg").touch()
    text = "File name;Class;Species\r\nForêt\\a.jpg;Mammalia;Lynx\xa0lynx\r\n"
    (tmp_path / "é" / "list.csv").write_bytes(text.encode("cp1252"))
    [example] = read_examples(tmp_path / "é" / "list.csv")
    assert (example.path, example.label) == (image_directory / "a.jpg", "Lynx lynx")


def test_a_taxon_stays_sensitive_until_a_sheet_explicitly_says_otherwise(tmp_path):
    def import_and_read_sensitive_flags(csv_text):
        path = tmp_path / "taxa.csv"
        path.write_text(csv_text)
        assert has_taxon_attributes(path)
        import_taxa(Workspace.open(tmp_path), path)
        return [row["sensitive"] for row in query_rows(tmp_path, "from taxa")]

    assert import_and_read_sensitive_flags("label,genus,is_sensitive\nlynx,Lynx,yes") == [True]
    assert import_and_read_sensitive_flags("Label;Sensitive (y/n)\nlynx;") == [True]
    with pytest.raises(UserError, match="If it means sensitive"):
        import_and_read_sensitive_flags("label,genus,sensitve\nlynx,Lynx,yes")
    with pytest.raises(UserError, match="must be in µm³"):
        import_and_read_sensitive_flags("label,biovolume (mm3)\nlynx,1")
    assert import_and_read_sensitive_flags("Label;Sensitive?\nlynx;non") == [False]


@pytest.fixture
def image_ids(workspace):
    sources = ["/cards/a/IMG1.JPG", "/cards/b/IMG1.JPG", "o0"]
    return store_predictions(workspace, "ridge", [(None, "dirt", {"source": source}) for source in sources])


def test_labels_are_matched_to_images_by_id_path_or_object(workspace, image_ids, tmp_path):
    opened_workspace = Workspace.open(workspace)
    labels_path = tmp_path / "labels.csv"
    labels_path.write_text(f"File;Label\n{image_ids[0]};Daphnia\nb\\img1.jpg;lynx\ngone.jpg;lynx\no0;\n")
    assert [import_labels(opened_workspace, labels_path) for _ in range(2)] == [(2, 2), (2, 0)]
    annotation = {"object_annotation_status": "validated", "object_annotation_category": "Calanus"}
    table_path = write_ecotaxa_table(tmp_path / "export", [annotation])
    assert import_labels(opened_workspace, table_path.parent) == (1, 1)
    labels = {row["image_id"]: row["label"] for row in query_rows(workspace, "from current_labels")}
    assert labels == dict(zip(image_ids, ["Daphnia", "lynx", "Calanus"], strict=True))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("IMG1.JPG,dirt", "2 stored images are named"),
        ("o0,daphnai", "'daphnai' is not known"),
        ("x.jpg,dirt", "None of the images"),
        ("o0,dirt,another camera", "None of the images"),
    ],
)
@pytest.mark.usefixtures("image_ids")
def test_an_ambiguous_label_file_stores_nothing(workspace, tmp_path, row, cause):
    (tmp_path / "labels.csv").write_text(f"path,label,deployment\n{row}\n")
    with pytest.raises(UserError, match=cause):
        import_labels(Workspace.open(workspace), tmp_path / "labels.csv")
    assert query_rows(workspace, "from labels") == []
