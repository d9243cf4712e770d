"""Decides where a deployment's imagery as a whole is outside the domain of the model that classified it.

The rule reads all of a deployment's predictions, so its result does not depend on the selected period.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import PurePath
from typing import NamedTuple

from deltalake import DeltaTable
from pydantic import TypeAdapter

from taxastream.analytics.effort_rules import is_camera_trap
from taxastream.analytics.session import AnalysisSession
from taxastream.core.atomic_io import write_atomically
from taxastream.storage.delta_tables import count_rows, open_table
from taxastream.storage.predicates import build_equality_predicate, build_in_predicate

UNIDENTIFIED_LABEL = "unidentified"
"""Replaces each label that a model gave outside its domain."""

# Novelty is a quantile among the model's validation images, so 5% of familiar imagery exceeds the first
# threshold, and 1% the second, above which the ensemble stores the roll-up taxon `unknown`.
NOVELTY_THRESHOLD = 0.95
UNKNOWN_THRESHOLD = 0.99

_MIN_IMAGE_COUNT = 15
_MIN_NOVEL_SHARE = 0.7
_MIN_UNKNOWN_SHARE = 1 / 3
_MIN_CAMERA_VISIT_COUNT = 5
_VISIT_GAP_MIN = 30
# Below this, scanning the table costs less than maintaining the cache.
_MIN_CACHED_ROW_COUNT = 200_000
_CACHE_FILE_NAME = "novelty-counts.json"


class DomainMismatch(NamedTuple):
    """A row of `domain_mismatches`."""

    deployment: str
    model_version: str
    image_count: int
    novel_share: float


type _NoveltyCounts = tuple[str, str | None, int, int]
"""A deployment, a model version, and their scored and novel images. It is also the cache's JSON layout."""


def find_domain_mismatches(
    session: AnalysisSession, min_cached_row_count: int = _MIN_CACHED_ROW_COUNT
) -> list[DomainMismatch]:
    """Return the scanned pairs of deployment and model version whose model labels must not be used.

    Args:
        min_cached_row_count: From this size of `predictions`, novelty counts are cached per data file.
    """
    scanned_names = session.get_parameter("scanned_deployments")
    scored_counts: Counter[tuple[str, str]] = Counter()
    novel_counts: Counter[tuple[str, str]] = Counter()
    for name, version, scored_count, novel_count in _read_novelty_counts(session, min_cached_row_count):
        if version is not None and (scanned_names is None or name in scanned_names):
            scored_counts[name, version] += scored_count
            novel_counts[name, version] += novel_count

    mismatches = []
    for (name, version), scored_count in sorted(scored_counts.items()):
        if scored_count < _MIN_IMAGE_COUNT:
            continue
        novel_share = novel_counts[name, version] / scored_count
        if novel_share >= _MIN_NOVEL_SHARE and _is_novel_throughout(session, name, version):
            mismatches.append(DomainMismatch(name, version, scored_count, novel_share))
    return mismatches


def build_domain_mismatch_predicate(session: AnalysisSession) -> str:
    """Return SQL for a prediction of `domain_mismatches`. A join would cost time per image even if empty."""
    names_by_version = defaultdict(list)
    for name, version in session.fetch_rows("SELECT deployment, model_version FROM domain_mismatches"):
        names_by_version[version].append(name)
    if not names_by_version:
        return "false"
    predicates = [
        f"{build_equality_predicate('model_version', version)} AND {build_in_predicate('deployment', names)}"
        for version, names in names_by_version.items()
    ]
    return f"({' OR '.join(predicates)}) IS TRUE"


def _is_novel_throughout(session: AnalysisSession, deployment_name: str, model_version: str) -> bool:
    """Distinguish foreign imagery from a bloom or one long visit, which can also be most of the images."""
    [summary] = session.query_table(
        "novelty_summary",
        deployment=deployment_name,
        model_version=model_version,
        min_familiar_day_image_count=_MIN_IMAGE_COUNT,
        max_familiar_day_share=1 - _MIN_NOVEL_SHARE,
    ).to_pylist()
    novel_label_count = summary["novel_label_count"]
    is_widespread = (
        novel_label_count >= 2
        and novel_label_count > summary["label_count"] / 2
        and summary["mean_daily_novel_share"] > 0.5
    )
    is_bloom = summary["has_dominant_label"] and summary["has_familiar_day"]
    if not is_widespread or is_bloom or summary["unknown_share"] < _MIN_UNKNOWN_SHARE:
        return False
    if not is_camera_trap(
        session.declared_deployments[deployment_name],
        has_camera_images=summary["has_camera_images"],
        has_plankton_data=summary["has_plankton_images"],
    ):
        return True
    [(visit_count,)] = session.query_rows(
        "novel_visit_count",
        deployment=deployment_name,
        model_version=model_version,
        visit_gap_min=_VISIT_GAP_MIN,
    )
    return visit_count >= _MIN_CAMERA_VISIT_COUNT


def _read_novelty_counts(session: AnalysisSession, min_cached_row_count: int) -> list[_NoveltyCounts]:
    """Return partial counts, which must be summed. They may include deployments that are not scanned."""
    # The cache describes the table's current files, and not an earlier or backfilled state.
    if not (session.selection.as_of or session.selection.backfill):
        table = open_table(session.workspace.tables, "predictions")
        if table and count_rows(table) >= min_cached_row_count:
            return _read_cached_counts(session, table)
    return session.query_rows("novelty_counts")


def _read_cached_counts(session: AnalysisSession, table: DeltaTable) -> list[_NoveltyCounts]:
    """Scan only the data files that the cache lacks. A data file is immutable and has a unique name."""
    cache_path = session.workspace.cache / _CACHE_FILE_NAME
    cached_counts: dict[str, list[_NoveltyCounts]] = {}
    # A missing or damaged cache is rebuilt.
    with suppress(OSError, ValueError):
        cached_counts = TypeAdapter(dict[str, list[_NoveltyCounts]]).validate_json(cache_path.read_bytes())
    file_names = {PurePath(uri).name for uri in table.file_uris()}
    counts_by_file = {name: cached_counts[name] for name in file_names & cached_counts.keys()}
    if uncached_names := file_names - cached_counts.keys():
        counts_by_file |= _count_novelty_by_file(session, table, uncached_names)
        # A read-only workspace can still be queried.
        with suppress(OSError):
            cache_path.parent.mkdir(exist_ok=True)
            write_atomically(cache_path, json.dumps(counts_by_file))
    return [counts for file_counts in counts_by_file.values() for counts in file_counts]


def _count_novelty_by_file(
    session: AnalysisSession, table: DeltaTable, file_names: Collection[str]
) -> dict[str, list[_NoveltyCounts]]:
    from pyarrow.dataset import FileSystemDataset  # Slow to import, and a warm cache does not need it.

    dataset = table.to_pyarrow_dataset()
    fragments = [
        fragment for fragment in dataset.get_fragments() if PurePath(fragment.path).name in file_names
    ]
    uncached_dataset = FileSystemDataset(fragments, dataset.schema, dataset.format, dataset.filesystem)
    scanner = uncached_dataset.scanner(columns=["__filename", "deployment", "model_version", "novelty"])
    session.connection.register("uncached_predictions", scanner)
    rows = session.fetch_rows("FROM count_novel_images(uncached_predictions)")
    session.connection.unregister("uncached_predictions")

    counts_by_file: dict[str, list[_NoveltyCounts]] = {file_name: [] for file_name in file_names}
    for path, name, version, scored_count, novel_count in rows:
        counts_by_file[PurePath(path).name].append((name, version, scored_count, novel_count))
    return counts_by_file
