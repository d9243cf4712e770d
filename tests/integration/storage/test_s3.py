import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from pyarrow.fs import copy_files

from infra.harness.object_store import BUCKET, run_object_store
from taxastream.core.workspace import Workspace
from taxastream.models.backup import copy_models
from taxastream.models.layout import ModelVersion
from taxastream.models.registry import ModelRegistry
from taxastream.pipeline.local import classify_files
from taxastream.storage.backup import back_up_workspace
from taxastream.storage.delta_tables import open_table
from taxastream.storage.maintenance import ClockGuard, maintain_tables
from taxastream.storage.table_directory import DamagedTableError, TableDirectory, get_active_files
from tests.support.commands import invoke_command, read_command_rows
from tests.support.environment import skip_or_fail
from tests.support.foreign_models import import_model, write_sparrow_bundle
from tests.support.table_history import (
    EXPECTED_LABELS,
    build_batch,
    read_image_ids,
    read_predicted_labels,
    repair_and_list_failures,
    verify_and_list_failures,
    write_history,
)
from tests.support.tables import open_writer


@pytest.fixture(scope="module")
def object_store(tmp_path_factory):
    if not shutil.which("weed"):
        skip_or_fail("needs SeaweedFS, which conda-forge has as seaweedfs")
    with run_object_store(tmp_path_factory.mktemp("s3")) as store:
        yield store


@pytest.fixture
def create_s3_workspace(object_store, tmp_path, monkeypatch):
    """A function that creates workspaces which share only a bucket prefix, as on different machines."""
    for name, value in object_store.get_environment().items():
        monkeypatch.setenv(name, value)
    prefix = uuid.uuid4().hex

    def create_workspace(directory_name):
        root = tmp_path / directory_name
        root.mkdir()
        (root / "taxastream.toml").write_text(f'storage = "s3://{BUCKET}/{prefix}"')
        return Workspace.open(root)

    return create_workspace


def upload_current_model(template_root, model_name, workspace):
    """Register the template's current version of `model_name` in `workspace`, and return that version."""
    model = ModelRegistry(Workspace.open(template_root)).get_current_model(model_name)
    draft = ModelVersion(shutil.copytree(model.path, workspace.root / model.version))
    ModelRegistry(workspace).register_model(draft, model_name)
    return model.version


def test_model_from_one_machine_classifies_on_another_and_a_third_counts(
    create_s3_workspace, synthetic_template, simulated_lake, simulated_season
):
    server = create_s3_workspace("server")
    analyst_root = create_s3_workspace("analyst").root
    # A synthetic model has no weights to compile.
    shutil.copytree(synthetic_template / "cache", server.cache)

    assert classify_files(server, [next(iter(simulated_season))], "lake").unclassified_count == 1
    version = upload_current_model(synthetic_template, "default", create_s3_workspace("trainer"))
    metrics = classify_files(server, [simulated_lake / "season"], "lake")

    assert (metrics.classified_count, metrics.already_stored_count) == (len(simulated_season) - 1, 1)
    assert metrics.backlog_count == 1
    maintenance_rows = read_command_rows(analyst_root, "maintain")
    merged_counts = {row["table"]: row["files_merged"] for row in maintenance_rows if row["files_merged"]}
    assert merged_counts == {"predictions": 2, "images": 2}
    count_rows = read_command_rows(analyst_root, "counts", "--rank", "class")
    assert sum(row["count"] for row in count_rows) == len(simulated_season)
    model_rows = read_command_rows(analyst_root, "models", "list")
    assert [(row["version"], row["current"]) for row in model_rows] == [(version, True)]
    assert read_command_rows(server.root, "embed")[0]["vectors"] == len(simulated_season)
    [row] = read_command_rows(analyst_root, "sql", "select min(image_id) as image_id from predictions")
    assert len(read_command_rows(analyst_root, "similar", row["image_id"], "--top", 3)) == 3
    assert not (server.root / "tables").exists()


def test_concurrent_writers_store_each_image_once(create_s3_workspace):
    workspace = create_s3_workspace("writers")

    def commit_overlapping_batches(_writer_index):
        writer = open_writer(workspace)
        new_counts = [len(writer.commit_batch(build_batch(ids), {})) for ids in ("ab", "bc", "cd", "de")]
        return writer.table_id, sum(new_counts)

    with ThreadPoolExecutor(4) as pool:
        table_ids, new_image_counts = zip(*pool.map(commit_overlapping_batches, range(4)), strict=True)

    assert len(set(table_ids)) == 1
    assert sum(new_image_counts) == 5
    assert read_image_ids(workspace, "predictions") == list("abcde")


def test_wrong_secret_key_is_explained_and_not_shown(create_s3_workspace, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    result = invoke_command(create_s3_workspace("operator").root, "status", should_succeed=False)
    assert "AWS_ variables" in result.stderr
    assert "wrong-secret" not in result.stderr


def test_models_uploaded_with_directory_markers_can_be_opened(
    create_s3_workspace, object_store, synthetic_template, tmp_path
):
    workspace = create_s3_workspace("operator")
    local_models = tmp_path / "models"
    shutil.copytree(synthetic_template / "models" / "pond", local_models / "pond")
    bucket_path = workspace.models.removeprefix("s3://")
    copy_files(str(local_models), bucket_path, destination_filesystem=object_store.open_filesystem())

    assert ModelRegistry(workspace).get_current_model("pond").get_weights_path(1).stat().st_size > 0
    back_up_workspace(workspace, tmp_path / "backup", copy_models)
    assert verify_and_list_failures(workspace) == []


def test_damage_in_a_bucket_is_reported_and_repaired_and_a_backup_opens_locally(
    create_s3_workspace, synthetic_template, tmp_path
):
    workspace = create_s3_workspace("operator")
    write_history(workspace)
    version = upload_current_model(synthetic_template, "pond", workspace)
    directory = TableDirectory(workspace.tables, "predictions")
    for entry_name in sorted(directory.list_log().entries.values())[-3:]:
        directory.delete_log_file(entry_name)

    with pytest.raises(DamagedTableError, match="log ends at version 2"):
        read_predicted_labels(workspace)
    assert verify_and_list_failures(workspace) == [("tables/predictions", "damaged")]
    assert repair_and_list_failures(workspace) == []
    maintain_tables(workspace)
    back_up_workspace(workspace, tmp_path / "backup", copy_models)

    backup = Workspace.open(tmp_path / "backup")
    assert backup.settings.storage is None
    assert verify_and_list_failures(backup) == []
    assert read_predicted_labels(backup) == read_predicted_labels(workspace) == EXPECTED_LABELS
    assert ModelRegistry(backup).get_current_version("pond") == version
    assert ClockGuard().find_clock_problem(workspace.tables) is None

    [path] = get_active_files(open_table(workspace.tables, "predictions"))
    directory.store.write_bytes(f"predictions/{path}", b"PAR1")
    with pytest.raises(DamagedTableError, match=f"{path} has 4 bytes"):
        open_writer(workspace)


def test_model_imported_on_one_machine_is_exported_on_another(create_s3_workspace, tmp_path):
    model = import_model(create_s3_workspace("importer").root, write_sparrow_bundle(tmp_path / "mammals"))
    export_path = tmp_path / "mammals.taxastream"

    invoke_command(create_s3_workspace("exporter").root, "models", "export", "current", export_path)

    assert import_model(tmp_path / "colleague", export_path).manifest == model.manifest
