"""Plots the table that `compute_counts` returns."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from taxastream.core.plotting import create_figure
from taxastream.errors import UserError
from taxastream.storage.schemas import Row

_MAX_LINE_COUNT = 8
_MAX_BAR_COUNT = 20
_MAX_PANEL_COUNT = 6
_FILE_SUFFIXES = (".png", ".svg", ".pdf")


class _SiteLayer(NamedTuple):
    site: str
    depth_min_m: float | None
    depth_max_m: float | None


def plot_counts(counts: pa.Table, output_path: Path, *, has_time_axis: bool = True) -> None:
    if output_path.suffix.lower() not in _FILE_SUFFIXES:
        raise UserError(
            f"Cannot plot to {output_path}. Its suffix must be one of: {', '.join(_FILE_SUFFIXES)}."
        )
    figure = build_counts_figure(counts, has_time_axis=has_time_axis)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_path)


def build_counts_figure(counts: pa.Table, *, has_time_axis: bool = True) -> Figure:
    """Plot the commonest organisms in one panel per site and depth layer, with gaps where none was sampled.

    Args:
        has_time_axis: Whether the periods are times. If not, they are plotted as categories.
    """
    site_column = counts.column_names[0]
    key_columns = [site_column, "depth_min_m", "depth_max_m"]
    layer_totals = counts.group_by(key_columns, use_threads=False).aggregate([("count", "sum")])
    largest_layers = layer_totals.sort_by([("count_sum", "descending")])[:_MAX_PANEL_COUNT]
    plotted_layers = {_SiteLayer(*row.values()) for row in largest_layers.select(key_columns).to_pylist()}

    rows_by_layer = defaultdict(list)
    plotted_sites = pa.array([layer.site for layer in plotted_layers], pa.string())
    for row in counts.filter(pc.field(site_column).isin(plotted_sites)).to_pylist():
        layer = _SiteLayer(*(row[column] for column in key_columns))
        if layer in plotted_layers:
            rows_by_layer[layer].append(row)

    panel_count = len(rows_by_layer)
    figure = create_figure(10, 1 + 3 * max(1, panel_count))
    for panel_number, (layer, rows) in enumerate(rows_by_layer.items(), start=1):
        axes = figure.add_subplot(panel_count, 1, panel_number)
        axes.set_title(_format_layer_title(layer), loc="left")
        _plot_panel(axes, rows, has_time_axis=has_time_axis)
    if panel_count < len(layer_totals) or not panel_count:
        figure.suptitle(f"The {panel_count} of {len(layer_totals)} series with most images")
    return figure


def _format_layer_title(layer: _SiteLayer) -> str:
    if layer.depth_min_m is None:
        return layer.site
    depth_max_m = layer.depth_min_m if layer.depth_max_m is None else layer.depth_max_m
    return f"{layer.site}, {layer.depth_min_m:g} to {depth_max_m:g} m"


def _plot_panel(axes: Axes, rows: list[Row], *, has_time_axis: bool) -> None:
    """Plot the `rows` of one site and depth layer: as lines if they have periods, and else as bars."""
    unit = next((row["unit"] for row in rows if row["unit"]), None)
    value_column = "abundance" if unit else "count"
    periods = sorted({row["period"] for row in rows} - {None})
    is_series = periods not in ([], ["all"])
    ranked_taxa = _rank_taxa_by_total(rows, value_column)
    plotted_taxa = ranked_taxa[: _MAX_LINE_COUNT if is_series else _MAX_BAR_COUNT]
    row_by_key = {(row["taxon"], row["period"]): row for row in rows}

    if is_series:
        rows_by_taxon = {
            taxon: [row_by_key.get((taxon, period), {}) for period in periods] for taxon in plotted_taxa
        }
        _plot_taxon_lines(axes, periods, rows_by_taxon, value_column, has_time_axis=has_time_axis)
        axes.set_ylabel(unit or "images")
    else:
        period = "all" if periods else None
        taxon_rows = [row_by_key.get((taxon, period), {}) for taxon in plotted_taxa]
        values, margins = _extract_values_and_margins(taxon_rows, value_column)
        axes.barh(plotted_taxa, values, xerr=margins if np.isfinite(margins).any() else None)
        axes.invert_yaxis()
        axes.set_xlabel(unit or "images")

    notes = []
    if len(plotted_taxa) < len(ranked_taxa):
        notes.append(f"the {len(plotted_taxa)} commonest of {len(ranked_taxa)} taxa")
    if any(row[f"corrected_{value_column}"] is not None and row["correction"] != "validated" for row in rows):
        notes.append(
            "points with an interval (95%) are corrected" if is_series else "corrected, with 95% intervals"
        )
    axes.set_title("; ".join(notes), loc="right", fontsize="small")


def _rank_taxa_by_total(rows: list[Row], value_column: str) -> list[str]:
    """Return the seen organisms, commonest first. Without any, return the seen taxa, or else all taxa."""
    seen_rows = [row for row in rows if _get_plotted_value(row, value_column)]
    organism_rows = [row for row in seen_rows if row["kind"] == "organism"]
    totals: dict[str, float] = defaultdict(float)
    for row in organism_rows or seen_rows or rows:
        totals[row["taxon"]] += _get_plotted_value(row, value_column) or 0
    return sorted(totals, key=totals.__getitem__, reverse=True)


def _plot_taxon_lines(
    axes: Axes,
    periods: list[str],
    rows_by_taxon: dict[str, list[Row]],
    value_column: str,
    *,
    has_time_axis: bool,
) -> None:
    """Plot one line per taxon. Each taxon has one row per period, which is empty where it has no value."""
    positions: Any = np.array(periods, "datetime64[m]") if has_time_axis else periods
    for taxon, rows in rows_by_taxon.items():
        values, margins = _extract_values_and_margins(rows, value_column)
        # The space keeps Matplotlib from omitting a label that starts with an underscore from the legend.
        [line] = axes.plot(positions, values, ".-" if has_time_axis else "o", linewidth=1, label=f" {taxon}")
        if np.isfinite(margins).any():
            axes.errorbar(positions, values, margins, fmt="none", color=line.get_color(), alpha=0.6)
    if has_time_axis:
        axes.xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator()))
    else:
        axes.tick_params("x", rotation=90)
    axes.set_ylim(bottom=0)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _get_plotted_value(row: Row, value_column: str) -> float | None:
    """Return the corrected value where there is one, since the interval belongs to it."""
    corrected_value = row.get(f"corrected_{value_column}")
    return row.get(value_column) if corrected_value is None else corrected_value


def _extract_values_and_margins(rows: list[Row], value_column: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the values, (rows,), and their distances to both bounds, (2, rows). Unknown ones are NaN."""
    values = np.array([_get_plotted_value(row, value_column) for row in rows], float)
    lows = np.array([row.get(f"{value_column}_low") for row in rows], float)
    highs = np.array([row.get(f"{value_column}_high") for row in rows], float)
    return values, np.abs([values - lows, highs - values])
