"""Groups a camera trap's sightings into independent events.

An event is the frames of one species at one location, until that species has been absent for the selection's
`event_gap_min`. Before that, the frames of each burst correct each other's uncertain labels. Both steps sort
millions of rows, so they run in NumPy.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taxastream.analytics.session import AnalysisSession
from taxastream.analytics.sql_session import Rows

BURST_GAP_S = 60
"""Frames of one camera that are at most this far apart form a burst."""
MIN_CERTAIN_CONFIDENCE = 0.8
_MIN_PLAUSIBLE_PROBABILITY = 0.05

_LABEL_COLUMNS = ["label_index", "support", "candidate_labels", "candidate_probabilities"]
_ASSIGNMENT_COLUMNS = [
    "sighting_id",
    "image_id",
    "period",
    "depth_min_m",
    "depth_max_m",
    "captured_at",
    "local_time",
    "is_human_label",
    "confidence",
]


@dataclass(frozen=True)
class _EventGrouping:
    """Rows of `camera_sightings` with the result of event detection. Each array is (sightings,)."""

    sightings: pa.Table
    label_indices: np.ndarray
    """The row of `label_taxa`, after the correction within the burst."""
    start_indices: np.ndarray
    """The row of `sightings` at which the event starts."""

    @property
    def is_event_start(self) -> np.ndarray:
        return self.start_indices == np.arange(len(self.start_indices))


def build_event_assignment_rows(session: AnalysisSession) -> Rows:
    if not session.get_parameter("has_camera_sites"):
        return []
    # The order makes the choice among simultaneous frames, and so each event's id, reproducible.
    grouping = _group_into_events(session, _ASSIGNMENT_COLUMNS, order_clause="ORDER BY sighting_id")
    sightings = grouping.sightings
    return (
        sightings.select([*_ASSIGNMENT_COLUMNS, "weight", "is_in_selection", "site_index"])
        .append_column("label_index", [grouping.label_indices])
        .append_column("is_event_start", [grouping.is_event_start])
        .append_column("first_image_id", sightings["image_id"].take(grouping.start_indices))
    )


def build_event_marker_rows(session: AnalysisSession) -> Rows:
    if not session.get_parameter("has_camera_sites"):
        return []
    is_by_sample = session.selection.by == "sample"
    grouping = _group_into_events(session, ["period" if is_by_sample else "local_time"])
    sightings = grouping.sightings
    is_event_start = grouping.is_event_start
    adds_to_rate = _compute_rate_mask(session, grouping)
    no_values = pa.nulls(len(sightings))
    markers = pa.table(
        {
            "site_index": sightings["site_index"],
            "label_index": grouping.label_indices,
            "is_event_start": is_event_start,
            "adds_to_rate": adds_to_rate,
            "local_time": no_values if is_by_sample else sightings["local_time"],
            "sample_period": sightings["period"] if is_by_sample else no_values,
        }
    )
    return markers.filter((is_event_start | adds_to_rate) & sightings["is_in_selection"].to_numpy())


def _compute_rate_mask(session: AnalysisSession, grouping: _EventGrouping) -> np.ndarray:
    """Return (sightings,): whether each is its site's first sighting of its event with known effort.

    A site's rate divides every event that it recorded by its effort, whichever camera fired first.
    """
    sightings = grouping.sightings
    is_event_start = grouping.is_event_start
    has_effort = sightings["weight"].is_valid().to_numpy()
    if not session.has_rows("SELECT location FROM sites WHERE is_camera GROUP BY ALL HAVING count(*) > 1"):
        return is_event_start & has_effort

    series_by_site = session.fetch_table(
        "SELECT dense_rank() OVER (ORDER BY site, depth_m, is_selected) AS series FROM sites ORDER BY rowid"
    )["series"].to_numpy()
    row_indices = np.flatnonzero(has_effort)
    # By time, and among simultaneous frames with the event's start first.
    time_order = np.lexsort((~is_event_start[row_indices], sightings["time_us"].to_numpy()[row_indices]))
    row_indices = row_indices[time_order]
    series = series_by_site[sightings["site_index"].to_numpy()[row_indices]]
    event_series_keys = grouping.start_indices[row_indices] * (len(series_by_site) + 1) + series
    _, first_occurrences = np.unique(event_series_keys, return_index=True)
    adds_to_rate = np.zeros(len(sightings), bool)
    adds_to_rate[row_indices[first_occurrences]] = True
    return adds_to_rate


def _group_into_events(
    session: AnalysisSession, extra_columns: list[str], order_clause: str = ""
) -> _EventGrouping:
    """Read `camera_sightings` with only the columns that event detection and the caller need."""
    columns = [*extra_columns, "site_index", "time_us", "is_in_selection", "weight", *_LABEL_COLUMNS]
    sightings = session.fetch_table(f"SELECT {', '.join(columns)} FROM camera_sightings {order_clause}")
    labels = session.fetch_table(
        "SELECT *, dense_rank() OVER (ORDER BY species) AS species_index FROM label_taxa ORDER BY rowid"
    )
    sites = session.fetch_table(
        """SELECT dense_rank() OVER (ORDER BY location) AS location_index,
                  rank() OVER (ORDER BY deployment) AS name_rank
           FROM sites ORDER BY rowid"""
    )
    times_us = sightings["time_us"].to_numpy()
    site_indices = sightings["site_index"].to_numpy()

    camera_order = _sort_stably(
        np.argsort(times_us, kind="stable"), sites["name_rank"].to_numpy()[site_indices]
    )
    is_burst_start = _mark_run_starts(
        site_indices[camera_order], times_us[camera_order], min_gap_us=BURST_GAP_S * 10**6 + 1
    )
    burst_ids = np.empty(len(sightings), np.int64)
    burst_ids[camera_order] = is_burst_start.cumsum()
    label_indices = _correct_labels_within_bursts(sightings, labels, burst_ids)
    del burst_ids

    location_species_keys = (
        sites["location_index"].to_numpy()[site_indices] * (len(labels) + 1)
        + labels["species_index"].to_numpy()[label_indices]
    )
    event_order = _sort_stably(_sort_stably(camera_order, times_us), location_species_keys)
    is_event_start = _mark_run_starts(
        location_species_keys[event_order],
        times_us[event_order],
        min_gap_us=round(session.selection.event_gap_min * 60e6),
    )
    start_indices = np.empty(len(sightings), np.int64)
    start_indices[event_order] = event_order[is_event_start][is_event_start.cumsum() - 1]
    return _EventGrouping(sightings.drop_columns(_LABEL_COLUMNS), label_indices, start_indices)


def _correct_labels_within_bursts(sightings: pa.Table, labels: pa.Table, burst_ids: np.ndarray) -> np.ndarray:
    """Return (sightings,): each one's row of `labels`, after the other frames of its burst are considered.

    An uncertain sighting of a species that is not established in its burst moves to an established species
    that it found plausible. So a blurred frame adds no species, while a second animal stays if it is clear
    or unlike the first.
    """
    label_indices = sightings["label_index"].to_numpy().copy()
    species_by_label = labels["species_index"].to_numpy()
    kind_by_label = labels["kind"].to_numpy()
    key_stride = len(labels) + 1

    def encode_burst_species(row_indices: np.ndarray, row_label_indices: np.ndarray) -> np.ndarray:
        return burst_ids[row_indices] * key_stride + species_by_label[row_label_indices]

    has_candidates = sightings["candidate_labels"].is_valid().to_numpy()
    uncertain_rows = np.flatnonzero(has_candidates & (kind_by_label != "human")[label_indices])
    is_in_uncertain_burst = np.isin(burst_ids, burst_ids[uncertain_rows])
    voter_rows = np.flatnonzero(is_in_uncertain_burst & (kind_by_label == "organism")[label_indices])
    established_keys = _find_established_species(
        encode_burst_species(voter_rows, label_indices[voter_rows]),
        sightings["support"].fill_null(1).to_numpy()[voter_rows],
        key_stride,
    )
    uncertain_keys = encode_burst_species(uncertain_rows, label_indices[uncertain_rows])
    movable_rows = uncertain_rows[~np.isin(uncertain_keys, established_keys)]

    # From here, each array has one entry per candidate label of a movable sighting.
    candidate_lists = sightings["candidate_labels"].take(movable_rows).combine_chunks()
    candidate_rows = movable_rows[pc.list_parent_indices(candidate_lists).to_numpy()]
    candidate_versions = labels["model_version"].take(label_indices[candidate_rows])
    candidate_indices = _find_label_indices(labels, candidate_versions, candidate_lists.flatten())
    probabilities = pc.list_flatten(sightings["candidate_probabilities"].take(movable_rows)).to_numpy()
    is_acceptable = (
        (candidate_indices >= 0)
        & (probabilities >= _MIN_PLAUSIBLE_PROBABILITY)
        & np.isin(encode_burst_species(candidate_rows, candidate_indices), established_keys)
    )
    # A sighting's candidates are listed from the most probable down, so its first acceptable one is taken.
    moved_rows, first_occurrences = np.unique(candidate_rows[is_acceptable], return_index=True)
    label_indices[moved_rows] = candidate_indices[is_acceptable][first_occurrences]
    return label_indices


def _find_established_species(
    burst_species_keys: np.ndarray, supports: np.ndarray, key_stride: int
) -> np.ndarray:
    """Return the keys of each burst's species with the most support, and of those with a certain sighting.

    Args:
        burst_species_keys: (sightings,), `burst * key_stride + species`.
        supports: (sightings,), the confidences.
    """
    unique_keys, key_indices = np.unique(burst_species_keys, return_inverse=True)
    key_bursts = unique_keys // key_stride
    # Rounded, so that the order of the sum does not decide a tie.
    total_supports = np.bincount(key_indices, supports).round(4)
    support_order = np.lexsort((-total_supports, key_bursts))
    _, first_of_burst = np.unique(key_bursts[support_order], return_index=True)
    certain_indices = key_indices[supports >= np.float32(MIN_CERTAIN_CONFIDENCE)]
    return unique_keys[np.union1d(support_order[first_of_burst], certain_indices)]


def _find_label_indices(
    labels: pa.Table, model_versions: pa.ChunkedArray, label_names: pa.Array
) -> np.ndarray:
    """Return the row of `labels` for each pair of `model_versions` and `label_names`, or else -1."""
    row_keys = pc.binary_join_element_wise(labels["model_version"], labels["label"], "/")
    search_keys = pc.binary_join_element_wise(model_versions, label_names, "/")
    return pc.index_in(search_keys, row_keys).fill_null(-1).to_numpy()


def _sort_stably(row_indices: np.ndarray, sort_keys: np.ndarray) -> np.ndarray:
    """Return `row_indices` sorted by `sort_keys[row_indices]`, keeping their order among equal keys."""
    return row_indices[np.argsort(sort_keys[row_indices], kind="stable")]


def _mark_run_starts(group_keys: np.ndarray, times_us: np.ndarray, min_gap_us: int) -> np.ndarray:
    """Return whether each row starts a group or follows a gap. The rows are sorted by group and time."""
    is_start = np.ones(len(times_us), bool)
    is_start[1:] = (group_keys[1:] != group_keys[:-1]) | (np.diff(times_us) >= min_gap_us)
    return is_start
