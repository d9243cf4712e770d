"""The abundance page's time series, as JSON and as CSV."""

import io
from datetime import date
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response
from pydantic import Field

from taxastream.analytics.abundance_chart import ChartInterval, build_range_selection
from taxastream.analytics.selection import Selection
from taxastream.errors import UserError
from taxastream.parsing.csv_files import write_csv
from taxastream_services.console.state import JsonObject, State

router = APIRouter(prefix="/api")

LastDay = Annotated[date, Field(ge=date(1900, 1, 1), le=date(2200, 12, 31))]
MAX_DAY_COUNT = 36_500
_MAX_CHART_PERIODS = 2500


def _parse_range_selection(
    state: State,
    deployment: str,
    interval: Annotated[ChartInterval, Query(alias="by")] = "day",
    rank: str | None = None,
    day_count: Annotated[int, Query(alias="days", ge=0, le=MAX_DAY_COUNT)] = 90,
    last_day: Annotated[LastDay | None, Query(alias="ending")] = None,
) -> Selection:
    rollup = state.context.rollup
    return build_range_selection(state.workspace, rollup, deployment, interval, day_count, last_day, rank)


_RangeSelection = Annotated[Selection, Depends(_parse_range_selection)]


@router.get("/abundance")
def get_abundance_chart(state: State, selection: _RangeSelection) -> JsonObject:
    chart = state.charts.load_chart(selection)
    if len(chart.periods) > _MAX_CHART_PERIODS:
        raise UserError(
            f"The selection has {len(chart.periods):,} periods, and a chart can show {_MAX_CHART_PERIODS:,}. "
            "Choose a longer period or a shorter range, or download the CSV."
        )
    return {
        "periods": chart.periods,
        "models": chart.model_versions,
        "series": chart.series,
        "notes": chart.caveats,
    }


@router.get("/abundance.csv")
def download_abundance_csv(state: State, selection: _RangeSelection) -> Response:
    buffer = io.BytesIO()
    write_csv(state.charts.load_chart(selection).counts, buffer)
    headers = {"Content-Disposition": f'attachment; filename="abundance-by-{selection.by}.csv"'}
    return Response(buffer.getvalue(), headers=headers, media_type="text/csv")
