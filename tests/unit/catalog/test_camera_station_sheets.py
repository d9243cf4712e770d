"""Stations, repeated stays, names and UTC offsets in the deployment sheets of camera surveys."""

from datetime import datetime

import pytest

from taxastream.catalog.deployment_sheet import read_deployment_sheet
from taxastream.core.names import validate_deployment_name
from taxastream.domain.deployment import Deployment, Deployments
from taxastream.errors import UserError

TWO_STAYS = "Station,Setup_date,Retrieval_date\nnorth,2024-09-01,2024-09-10\nnorth,2024-05-01,2024-09-01\n"


def parse_deployments_by_name(directory, sheet_text, declared_deployments=()):
    sheet_path = directory / "sheet.csv"
    sheet_path.write_text(sheet_text)
    rows = read_deployment_sheet(sheet_path, Deployments(declared_deployments))
    return {row.deployment.name: row.deployment for row in rows}


def test_placename_column_is_location(tmp_path):
    deployments = parse_deployments_by_name(
        tmp_path, "deployment_id,placename,camera_id\na,ridge,1\nb,ridge,2\n"
    )
    locations = {name: deployment.location for name, deployment in deployments.items()}
    assert locations == {"a": "ridge", "b": "ridge"}


def test_repeated_row_is_one_deployment(tmp_path):
    deployments = parse_deployments_by_name(tmp_path, "Station,Camera\nnorth,A\nsouth,B\nsouth,B\n")
    assert list(deployments) == ["north", "south"]


def test_second_stay_is_another_deployment_at_same_location(tmp_path):
    deployments = parse_deployments_by_name(tmp_path, TWO_STAYS)
    assert {name: (stay.location, stay.start.month) for name, stay in deployments.items()} == {
        "north": ("north", 5),
        "north-2024-09-01": ("north", 9),
    }


def test_declared_stay_keeps_its_name(tmp_path):
    declared_deployments = {"north": Deployment(name="north", start=datetime(2024, 9, 1))}
    deployments = parse_deployments_by_name(tmp_path, TWO_STAYS, declared_deployments)
    assert list(deployments) == ["north", "north-2024-05-01"]


def test_overlapping_stays_are_rejected(tmp_path):
    with pytest.raises(UserError, match="line 3: 'north' has a row above"):
        parse_deployments_by_name(
            tmp_path, TWO_STAYS.replace("2024-05-01,2024-09-01", "2024-05-01,2024-09-05")
        )


@pytest.mark.parametrize("name", ["\u0645\u06cc\u200c\u0634\u0648\u062f", "\u68ee\u3000A"])
def test_name_may_contain_spaces_and_joiners_of_its_script(name):
    assert validate_deployment_name(name) == name


@pytest.mark.parametrize("name", ["\u200c", "a\u202eb", "a\nb"])
def test_invisible_or_misleading_name_is_rejected(name):
    with pytest.raises(ValueError, match="printable"):
        validate_deployment_name(name)


@pytest.mark.parametrize(
    ("sheet_text", "is_known"),
    [
        ("deployment,lat,lon\na,34,-111", False),
        ("deployment,lat,lon,utc_offset\na,34,-111,0", True),
        ("deployment,lat,lon,start\na,34,-111,2024-05-01T00:00:00-07:00", True),
        ("deployment,lat,lon,start\na,34,-111,2024-05-01T07:00:00Z", False),
        ("deployment,lat,lon\na,52,-1", False),
    ],
)
def test_utc_offset_is_known_only_if_declared(tmp_path, sheet_text, is_known):
    assert parse_deployments_by_name(tmp_path, sheet_text)["a"].is_utc_offset_known == is_known
