"""Computes each ecological figure of a session as a table. docs/ecology.md defines the columns."""

import difflib
from numbers import Real

import numpy as np
import pyarrow as pa

from taxastream.analytics.corrections import build_forecast_rows
from taxastream.analytics.session import AnalysisSession
from taxastream.errors import UserError
from taxastream_taxonomy.lineages import normalize_name

_MAX_DENSE_ROW_COUNT = 20_000_000
_MAX_OCCASION_COUNT = 5000


def compute_counts(session: AnalysisSession, *, is_sparse: bool = False) -> pa.Table:
    """Return the abundance per site, depth layer, period and taxon; if `is_sparse`, of seen taxa only."""
    relation_name = "sparse_taxon_counts" if is_sparse else "taxon_counts"
    counts = session.fetch_table(
        f"""SELECT * EXCLUDE (cell_id, taxon_id, path, is_camera) FROM {relation_name}
            ORDER BY cell_id, taxon, taxon_id"""
    )
    return _rename_site_column(session, counts)


def check_dense_row_count(session: AnalysisSession) -> None:
    """Raise a UserError if `taxon_counts` would be too large to hold in memory."""
    row_count = session.fetch_value("SELECT count(*) FROM cells JOIN site_taxa USING (site)")
    if row_count > _MAX_DENSE_ROW_COUNT:
        raise UserError(
            f"With its zeros, the result has {row_count:,} rows; the limit is {_MAX_DENSE_ROW_COUNT:,}. "
            "Pass --sparse, a longer period as --by, or a higher --rank."
        )


def compute_diversity(session: AnalysisSession) -> pa.Table:
    return _rename_site_column(session, session.query_table("diversity_report"))


def compute_dissimilarity(session: AnalysisSession, *, should_compare_all_pairs: bool = False) -> pa.Table:
    """Return Bray-Curtis between each sampled period and the next, within a site and depth layer."""
    pairs = session.query_table("dissimilarity_report", should_compare_all_pairs=should_compare_all_pairs)
    return _rename_site_column(session, pairs)


def compute_activity(session: AnalysisSession) -> pa.Table:
    """Return each taxon's distribution over the day. The selection must be by `hour-of-day`."""
    return _rename_site_column(session, session.query_table("activity_report"))


def compute_size_distribution(session: AnalysisSession) -> pa.Table:
    if not session.has_rows("FROM tallies WHERE pixel_um NOT NULL"):
        raise UserError(
            "No selected image has a known pixel size. "
            "Set it with `taxastream deployments set NAME pixel_um=...`."
        )
    return _rename_site_column(session, session.query_table("size_report"))


def forecast_audit_sizes(session: AnalysisSession, relative_half_width: float) -> pa.Table:
    """Return how many more audit answers each cell and taxon needs. It can be called once per session."""
    session.require("taxon_counts")  # Its size limit is checked before the slow forecast.
    session.load_rows("audit_forecasts", build_forecast_rows(session, relative_half_width))
    return _rename_site_column(session, session.query_table("audit_forecast_report"))


def _rename_site_column(session: AnalysisSession, table: pa.Table) -> pa.Table:
    """Rename `site` to `deployment` or `location`, whichever the selection groups by."""
    return table.rename_columns({"site": session.selection.per})


def compute_detection_history(session: AnalysisSession, taxon_name: str, occasion_days: int) -> pa.Table:
    """Return one row per site in the wide layout of R's unmarked: `site`, `y.1`..., `effort.1`....

    The selection must be by `day`. All sites share the occasions. The first one starts on `since` or on the
    first sampled day, which the table's metadata gives as `first_day`.
    """
    if not isinstance(occasion_days, Real) or occasion_days < 1 or occasion_days % 1:
        raise UserError(f"An occasion must last a whole number of days from 1, not {occasion_days!r}.")
    occasion_days = int(occasion_days)
    taxon_ids = _find_contained_taxon_ids(session, taxon_name)
    first_sampled_day = session.fetch_value("SELECT min(period::DATE) FROM cells WHERE effort NOT NULL")
    if first_sampled_day is None:
        raise UserError(
            "No selected deployment has known effort, so an absence cannot be distinguished from a lack of "
            "sampling. Declare each deployment's start and end with `taxastream deployments import`. "
            "A camera with unread files has no effort."
        )
    first_day = session.selection.since.date() if session.selection.since else first_sampled_day
    site_days = session.query_table(
        "daily_detections", taxon_ids=taxon_ids, first_day=first_day, occasion_days=occasion_days
    )
    if not site_days:
        raise UserError(f"No deployment with known effort has a model or a label that covers {taxon_name!r}.")
    day_indices = (site_days["day"].to_numpy() - np.datetime64(first_day)).astype(int)
    history = _pivot_by_occasion(site_days, day_indices // occasion_days)
    return history.replace_schema_metadata({"first_day": first_day.isoformat()})


def _pivot_by_occasion(site_days: pa.Table, occasion_indices: np.ndarray) -> pa.Table:
    """Convert rows of `daily_detections.sql`, with their `occasion_indices`, to one row per site."""
    occasion_count = occasion_indices.max() + 1
    if occasion_count > _MAX_OCCASION_COUNT:
        raise UserError(
            f"The history would have {occasion_count:,} occasions; the limit is {_MAX_OCCASION_COUNT:,}. "
            "Raise --occasion-days, or pass --since."
        )
    site_names, site_indices = np.unique(site_days["site"].to_numpy(), return_inverse=True)

    def sum_by_occasion_and_site(day_values: np.ndarray) -> np.ndarray:
        sums = np.zeros((occasion_count, len(site_names)))
        np.add.at(sums, (occasion_indices, site_indices), day_values)
        return sums

    efforts = sum_by_occasion_and_site(site_days["effort"].fill_null(0).to_numpy())
    is_detected = sum_by_occasion_and_site(site_days["is_detected"].fill_null(False).to_numpy()) > 0
    inconclusive_day_counts = sum_by_occasion_and_site(
        ~site_days["can_show_absence"].fill_null(False).to_numpy()
    )
    is_unknown = ~is_detected & ((efforts == 0) | (inconclusive_day_counts > 0))

    columns = {"site": pa.array(site_names)}
    for prefix, matrix in (("y", is_detected.astype(np.int8)), ("effort", efforts)):
        for index, site_values in enumerate(matrix):
            columns[f"{prefix}.{index + 1}"] = pa.array(site_values, mask=is_unknown[index])
    return pa.table(columns)


def _find_contained_taxon_ids(session: AnalysisSession, taxon_name: str) -> list[int]:
    """Return the ids of the living label called `taxon_name`, and of every living taxon below that name."""
    is_living = "kind NOT IN ('non-living', 'unclassified')"
    names_by_taxon_id = {
        taxon_id: path.split("/")
        for taxon_id, path in session.fetch_rows(
            f"SELECT taxon_id, path || lineage FROM reported_taxa WHERE {is_living}"
        )
    }
    species_rows = session.fetch_rows(f"SELECT DISTINCT taxon_id, species FROM label_taxa WHERE {is_living}")
    current_name = session.label_resolver.names.get_current_name(taxon_name)
    search_keys = {normalize_name(taxon_name), normalize_name(current_name)}
    taxon_ids = [
        taxon_id
        for taxon_id, names in names_by_taxon_id.items()
        if search_keys & set(map(normalize_name, names))
    ]
    taxon_ids += [taxon_id for taxon_id, species in species_rows if normalize_name(species) in search_keys]
    if taxon_ids:
        return taxon_ids

    all_names = {name for names in names_by_taxon_id.values() for name in names if name}
    hint = "`taxastream counts --by all` lists the taxa."
    if similar_names := difflib.get_close_matches(taxon_name, all_names):
        hint = f"Did you mean {' or '.join(similar_names)}?"
    raise UserError(f"No model or human label has an organism named {taxon_name!r}. {hint}")
