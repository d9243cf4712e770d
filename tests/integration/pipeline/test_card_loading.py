import pytest

from infra.simulated_files import write_camera_card
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.pipeline.card_loading import CardLoader
from tests.support.pipeline import classify_path


@pytest.mark.usefixtures("fake_backend")
def test_successive_deployments_share_a_directory_by_the_times_of_its_frames(workspace, tmp_path):
    write_camera_card(tmp_path / "ridge", [f"2024:{month:02}:05 10:00:00" for month in (5, 7, 9)])
    sheet_path = tmp_path / "sheet.csv"
    sheet_path.write_text(
        "deployment,location,start,end,folder\n"
        "spring,ridge,2024-05-01,2024-05-20,ridge\n"
        "summer,ridge,2024-07-01,2024-07-20,ridge\n"
    )
    classify_path(workspace, write_camera_card(tmp_path / "retimed", ["2024:05:05 22:00:00"]), "spring")

    spring, summer = CardLoader(Workspace.open(workspace), sheet_path).preview_cards()

    assert (spring.card.deployment.name, summer.card.deployment.name) == ("spring", "summer")
    assert (spring.image_count, spring.new_count, spring.retimed_count, spring.outside_dates_count) == (
        1,
        0,
        1,
        0,
    )
    assert (summer.image_count, summer.new_count, summer.retimed_count, summer.outside_dates_count) == (
        2,
        2,
        0,
        1,
    )


@pytest.mark.parametrize(
    ("second_directory", "expected_message"),
    [
        ("absent", "1 of the deployments have no card directory, such as b"),
        ("ridge", "a and b would both get the images"),
        ("ridge\\DCIM", "b and a would both get the images"),
    ],
)
def test_missing_or_shared_card_directory_is_refused(tmp_path, second_directory, expected_message):
    (tmp_path / "ridge" / "DCIM").mkdir(parents=True)
    sheet_path = tmp_path / "sheet.csv"
    sheet_path.write_text(f"deployment,folder\na,ridge\nb,{second_directory}\n")
    with pytest.raises(UserError, match=expected_message):
        CardLoader(Workspace.open(tmp_path / "workspace"), sheet_path)
