"""Plots show corrected values with their intervals, and say how many taxa they omit."""

import pyarrow as pa

from taxastream.analytics.plots import build_counts_figure


def build_count_table(periods, taxon_count):
    """Return counts whose first period is audited, with corrected counts of twice the plain ones."""
    null_columns = ("depth_min_m", "depth_max_m", "unit", "corrected_count", "count_low", "count_high")
    rows = []
    for period in periods:
        for count in range(1, taxon_count + 1):
            row = {"deployment": "lake", "period": period, "taxon": f"taxon {count}", "kind": "organism"}
            row |= {"count": count, "correction": "uncorrected"} | dict.fromkeys(null_columns)
            if period == periods[0]:
                row |= {"correction": "audited", "corrected_count": 2 * count}
                row |= {"count_low": 2 * count - 1, "count_high": 2 * count + 3}
            rows.append(row)
    return pa.Table.from_pylist(rows)


def test_lines_have_corrected_points_on_their_intervals():
    [axes] = build_counts_figure(build_count_table(["2024-05", "2024-06"], 19)).axes

    assert "the 8 commonest of 19 taxa" in axes.get_title("right")
    assert axes.lines[0].get_ydata().tolist() == [38, 19]
    assert axes.collections[0].get_segments()[0][:, 1].tolist() == [37, 41]


def test_bars_have_corrected_lengths():
    [axes] = build_counts_figure(build_count_table(["all"], 25)).axes

    assert "the 20 commonest of 25 taxa" in axes.get_title("right")
    assert axes.patches[0].get_width() == 50
