"""The backfill job's fallback to a child process, with a stub of Ray whose workers always crash."""

import shutil
import sys
from dataclasses import replace
from unittest.mock import MagicMock

from taxastream.core.settings import ServingSettings, Settings
from taxastream.core.workspace import Workspace
from taxastream.models.registry import ModelRegistry
from taxastream.pipeline.local import classify_files
from taxastream_jobs.backfill import backfill_on_ray
from tests.support.tables import query_rows


class StubRayError(Exception):
    pass


class StubRayActorError(StubRayError):
    pass


def test_chunks_in_flight_and_unsent_are_classified_after_the_workers_crash(
    workspace, simulated_lake, monkeypatch, caplog
):
    settings = Settings(serving=ServingSettings(batch_images=16))
    opened_workspace = replace(Workspace.open(workspace), settings=settings)
    classify_files(opened_workspace, [simulated_lake / "val"], "lake")
    registry = ModelRegistry(opened_workspace)
    pond_model = registry.get_current_model("pond")
    shutil.move(pond_model.path, opened_workspace.models / "default")
    new_model = registry.find_model(pond_model.version)
    registry.promote_model(new_model)

    ray = MagicMock()
    ray.nodes.return_value = [{"Alive": True, "Resources": {"CPU": 1}}]
    ray.cluster_resources.return_value = {}
    ray.get.side_effect = StubRayActorError
    ray.exceptions.RayError = StubRayError
    ray.exceptions.RayActorError = StubRayActorError
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setitem(sys.modules, "ray.exceptions", ray.exceptions)

    # One worker has three of the four chunks in flight when its first result is requested.
    assert backfill_on_ray(MagicMock(), opened_workspace, new_model) == 60

    assert "A worker died repeatedly" in caplog.text
    assert ray.kill.call_count == 1
    results = query_rows(opened_workspace, "select image_id, model_version from backfill order by 1")
    assert results == query_rows(
        opened_workspace,
        f"select image_id, '{new_model.version}' as model_version from predictions order by 1",
    )
