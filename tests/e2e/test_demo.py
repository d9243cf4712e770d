import pytest
from PIL import Image

from tests.support.commands import read_command_rows, run_command

pytestmark = pytest.mark.ray


def test_the_demo_finds_the_simulated_blooms_in_their_weeks(tmp_path):
    result = run_command(tmp_path, "demo")
    weekly_counts = read_command_rows(tmp_path, "counts", "--by", "week", "--sparse")
    peak_weeks = {row["taxon"]: row["period"] for row in sorted(weekly_counts, key=lambda row: row["count"])}
    assert [peak_weeks[taxon] for taxon in ("asterionella", "fragilaria", "daphnia")] == [
        "2024-04-08",
        "2024-04-15",
        "2024-04-29",
    ]
    assert len(result.stdout.splitlines()) == len(weekly_counts) + 1
    assert "taxastream console" in result.stderr
    with Image.open(tmp_path / "counts.png") as plot:
        assert plot.width > 600
