"""Describes what a session's figures exclude, and why."""

from collections import defaultdict

from taxastream.analytics.session import AnalysisSession

_MAX_LISTED_SUBJECTS = 5
_OFFSET_REMEDY = "declare it with `taxastream deployments set NAME utc_offset=...`"
# In the order of the output. The keys are those of caveat_subjects.sql, and `utc_times`.
_DESCRIPTIONS = {
    "out_of_domain": (
        "Deployments outside the model's domain, whose images count as unidentified until people label them "
        "or a model trained on such images is backfilled"
    ),
    "unclassified": (
        "Images that no model has classified yet, so that taxa there have lower bounds and no zeros; "
        "`taxastream status` says how to classify them"
    ),
    "excluded_samples": "Samples that are left out; `taxastream samples list` gives the reasons",
    "missing_frames": "Frames that a package lists and that are missing, so there are no rates",
    "unread_clips": "Video clips that are not read, so there are no rates and no zeros",
    "rejected_files": "Files that were rejected, so there are no rates and no zeros; classify intact copies",
    "subset_samples": "Samples that hold a subset of their objects, so they give no rates and no zeros",
    "analysis_times": "Samples dated by their analysis; set started_at with `taxastream samples set`",
    "off_duty_images": (
        "Images that are left out because they lie outside the declared time; check the clock and the dates"
    ),
    "unweighted_images": "Images that add to no rate because their time or volume is unknown",
    "no_images": "Deployments with effort and no image, which count as zeros; check that they are loaded",
    "silent_plankton_cameras": "Live plankton cameras with a day without images, which adds no effort",
    "silent_camera_traps": (
        "Days since a live camera trap's last frame, which count as zeros; set its end if it has failed"
    ),
    "mistimed_deployments": (
        "Deployments that get no rates because no image has a time near their dates; check the clock"
    ),
    "no_end_date": "Deployments that get no rates until they have an end or are set live",
    "no_measure_factor": "Labels with no factor for {measure}; add one with `taxastream taxa import`",
    "shared_images": (
        "Images that two deployments both count; merge them with `deployments rename`, or exclude one"
    ),
    "pooled_stations": "Cameras that watch one location at the same time, and are counted as one station",
    "solar_offsets": (
        f"Deployments whose hours follow the longitude because they have no UTC offset; {_OFFSET_REMEDY}"
    ),
    "utc_times": (
        f"Deployments whose days and hours are in UTC because they have no UTC offset; {_OFFSET_REMEDY}"
    ),
}


def list_caveats(session: AnalysisSession) -> list[str]:
    """Return one sentence per kind of caveat that applies, which lists the first few of its subjects."""
    subjects_by_key = defaultdict(list)
    for caveat_key, subject, quantity in session.query_rows("caveat_subjects"):
        subjects_by_key[caveat_key].append(subject if quantity is None else f"{subject} ({quantity:,})")
    subjects_by_key["utc_times"] = _find_deployments_in_utc(session)
    return [
        f"{description.format(measure=session.selection.measure)}: {_format_subject_list(subjects)}."
        for caveat_key, description in _DESCRIPTIONS.items()
        if (subjects := subjects_by_key[caveat_key])
    ]


def _find_deployments_in_utc(session: AnalysisSession) -> list[str]:
    """Return those with zoned times and no UTC offset, if the period is short enough for that to matter."""
    if session.selection.by not in ("hour", "hour-of-day", "day"):
        return []
    selected_names = session.fetch_column(
        """SELECT deployment FROM sites ANTI JOIN solar_offsets USING (deployment)
           WHERE is_selected AND NOT is_excluded"""
    )
    names = [name for name in selected_names if not session.declared_deployments[name].is_utc_offset_known]
    if not names:
        return []
    zoned_rows = "FROM scanned_predictions WHERE clock_has_zone AND deployment IN ?"
    if len(names) == 1:
        # The scan can stop at the first zoned time.
        return names if session.has_rows(zoned_rows, names) else []
    return sorted(session.fetch_column(f"SELECT DISTINCT deployment {zoned_rows}", names))


def _format_subject_list(subjects: list[str]) -> str:
    text = ", ".join(subjects[:_MAX_LISTED_SUBJECTS])
    if len(subjects) > _MAX_LISTED_SUBJECTS:
        text += f" and {len(subjects) - _MAX_LISTED_SUBJECTS:,} more"
    return text
