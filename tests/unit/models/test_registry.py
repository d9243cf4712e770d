import json

import pytest

from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.models.manifest import parse_manifest
from taxastream.models.registry import ModelRegistry, NoModelError, generate_version
from tests.support.models import build_manifest


def test_a_new_version_sorts_last_after_the_clock_stepped_back():
    assert generate_version(["29990101-000000-ffff", "imported"]).startswith("29990101-000001-")


def test_a_missing_model_name_is_reported_with_the_command_that_trains_it(workspace):
    with pytest.raises(NoModelError, match=r"No model named 'reef'.*train DATA --model reef"):
        ModelRegistry(Workspace.open(workspace)).get_current_model("reef")


def test_the_only_version_cannot_be_rolled_back(workspace):
    with pytest.raises(UserError, match="'pond' has no earlier version"):
        ModelRegistry(Workspace.open(workspace)).roll_back_model("pond")


def test_a_manifest_is_stored_under_the_released_keys():
    manifest = build_manifest()
    content = manifest.model_dump_json().encode()
    document = json.loads(content)

    assert list(document["cascade"]) == ["gates", "quorum", "doubted"]
    assert list(document["cascade"]["gates"]["geometric"]) == ["rival_weights", "most_doubt", "most_novelty"]
    assert list(document["calibration"]) == [
        "member_temperatures",
        "means",
        "doubt_weight",
        "strangeness_quantiles",
    ]
    assert list(document["calibration"]["means"]["geometric"]) == ["weights", "temperature", "back_off"]
    assert parse_manifest(content, "manifest.json") == manifest
