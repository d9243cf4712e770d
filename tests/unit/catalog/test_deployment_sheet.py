"""A sheet of deployments, as users save it."""

from datetime import datetime

import pytest

from taxastream.catalog.deployment_sheet import read_deployment_sheet
from taxastream.domain.deployment import Deployment, Deployments, Outage
from taxastream.errors import UserError
from tests.support.environment import get_sample_path

RIDGE = Deployment(
    name="Crête",
    latitude=47.5,
    longitude=-8.25,
    utc_offset="+05:30",
    start=datetime(2024, 5, 1, 14, 30),
    end=datetime(2024, 5, 21),
    outages=[Outage(start=datetime(2024, 5, 3), end=datetime(2024, 5, 5))],
)


def read_sheet_text(tmp_path, text, encoding="utf-8", declared=(), **options):
    path = tmp_path / "sheet.csv"
    path.write_bytes(text.encode(encoding))
    rows = read_deployment_sheet(path, Deployments(declared), ["forest"], **options)
    return [row.deployment for row in rows]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (
            "deployment,latitude,longitude,utc_offset,start,end,outages\n"
            "Crête,47.5,-8.25,+05:30,2024-05-01 14:30,2024-05-20,2024-05-03/2024-05-04",
            "utf-8",
        ),
        (
            "Survey 2024;;\r\n\r\n"
            "Deployment;Lat;Long;Time zone;Start;End;Outage start;Outage end;Notes\r\n"
            ";;\r\nCrête;47,5;-8,25;5,5;01.05.2024 14:30;20.05.2024;03.05.24;04.05.24;wet\r\n",
            "cp1252",
        ),
        (
            "Station\tLAT\tLON\tUTC offset\tSetup_date\tSetup_time"
            "\tRetrieval_date\tProblem1_from\tProblem1_to\n"
            "Crête\t47°30' N\t8.25W\tUTC+5:30\t5/1/2024\t2:30 PM\t5/20/2024\t5/3/2024\t5/4/2024",
            "utf-16",
        ),
        (
            "deploymentID,latitude,longitude,deploymentStart,deploymentEnd,outages\n"
            "Crête,47.5,-8.25,2024-05-01T14:30:00+05:30,2024-05-20T18:30:00Z,3 May 2024 to 45416",
            "utf-8-sig",
        ),
    ],
    ids=["clean", "Excel in Europe", "camtrapR in America", "zones"],
)
def test_a_sheet_as_people_save_it_gives_the_same_deployment(tmp_path, text, encoding):
    has_zones = "+05:30,2024-05-20T" in text
    assert read_sheet_text(tmp_path, text, encoding) == [
        RIDGE.model_copy(update={"dates_have_zone": has_zones, "has_utc_offset": None if has_zones else True})
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("deployment,start\na,03/04/2024", "line 2: start: .*day/month.*--day-first"),
        ("deployment,start\na,May 2024", "not a date"),
        ("deployment,start\na,2024-05-01 10:00 CEST", "not a date"),
        ("deployment,start,end\na,2024-05-02,2024-04-30", "ends before it starts"),
        ("deployment,timezone\na,Europe/Zurich", "fixed offset"),
        ("deployment,lat,lon\na,470000,8", "latitude"),
        ("deployment,lat\na,4\n", "go together"),
        ("deployment,lat,lon\na,0,0", "line 2: latitude: 0, 0 is a placeholder"),
        ("deployment,ml_per_frame\na,99999", "ml_per_frame: 99999 is a placeholder"),
        ("deployment,start\na,1970-01-01", "start: .*clock that was not set"),
        ("deployment,model\na,x\na,y", "line 3: 'a' has a row above"),
        ("deployment,start,utc_ofset\na,2024-05-01,1", "If it means utc_offset"),
        ("deployment,outage_start,start\na,2024-05-01,", "both its start and its end"),
        ("deployment,location,lat,lon\na,Park,47,8\nb,Park,48,8", "over 500 m apart"),
        ("deployment,depth (ft)\na,30", "must be in metres"),
        ('deployment,location\na,"Ford\nb,Park\n', "line 2 opens a quote"),
        ("x,y\n1,2", "no header row"),
    ],
)
def test_an_ambiguous_or_invalid_sheet_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        read_sheet_text(tmp_path, text)


def test_a_second_sheet_changes_only_its_own_columns(tmp_path):
    deployments = read_sheet_text(
        tmp_path, "deployment,end,outages\nCrête,03/06/2024,", declared={"Crête": RIDGE}, is_day_first=True
    )
    assert deployments == [RIDGE.model_copy(update={"end": datetime(2024, 6, 4), "outages": ()})]


def test_columns_that_only_share_a_name_with_a_field_are_ignored(tmp_path):
    text = "camera,site,model,lat,lon\na,Park,Trophy Cam,47,8\nb,Park,HC600,48,8\nc,Ford,,40,8\nd,Ford,,40,8"
    assert [(deployment.location, deployment.model) for deployment in read_sheet_text(tmp_path, text)] == [
        (None, None)
    ] * 2 + [("Ford", None)] * 2
    text = "Station,Camera,Model,Outage start,Outage end,Outage start,Outage end\n"
    text += "A,1,Forest,1.5.24,1.5.24,3.5.24,3.5.24"
    deployments = read_sheet_text(tmp_path, text + "\nA,2,,,,,")
    assert [
        (deployment.name, deployment.location, deployment.model, len(deployment.outages))
        for deployment in deployments
    ] == [
        ("A-1", "A", "forest", 2),
        ("A-2", "A", None, 0),
    ]


def test_one_location_may_be_typed_in_several_ways(tmp_path):
    text = "deployment;location\na;Forêt noire\nb;FORE\u0302T\xa0NOIRE\n"
    assert [deployment.location for deployment in read_sheet_text(tmp_path, text)] == ["Forêt noire"] * 2


def test_loading_a_sheet_again_undoes_no_correction(tmp_path):
    assert read_sheet_text(
        tmp_path, "deployment,lat,lon,outages\nCrête,,,", declared={"Crête": RIDGE}, should_clear_blanks=False
    ) == [RIDGE]


def test_a_real_camtrap_table_is_a_sheet():
    first, *_ = read_deployment_sheet(
        get_sample_path("formats/camtrap_dp/example_1.0.2/deployments.csv"), Deployments()
    )
    assert (first.deployment.utc_offset, first.deployment.start) == (
        "+02:00",
        datetime(2020, 5, 30, 4, 57, 37),
    )
