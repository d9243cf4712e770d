"""Chooses the directory from which a MegaDetector export's relative paths start."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from taxastream.analytics.session import AnalysisSession
from taxastream.errors import UserError
from taxastream.exports.plan import format_count_notes


class BaseDirectory(NamedTuple):
    """A row of the relation `base_directories`."""

    deployment: str
    directory: str
    replacement: str
    """What the deployment's relative paths start with."""


@dataclass(frozen=True, kw_only=True)
class PathLayout:
    """The inputs of the relation `frame_paths`. Each directory ends with a slash, or is empty."""

    root_directory: str | None = None
    """The user's choice. Frames outside it are omitted."""
    base_directories: Sequence[BaseDirectory] = ()
    notes: Sequence[str] = ()


def choose_path_layout(session: AnalysisSession, root: Path | str | None) -> PathLayout:
    """Start the paths from `root`, or without one, from the deepest directory that contains all frames."""
    return _create_root_layout(session, root) if root else _infer_common_layout(session)


def _create_root_layout(session: AnalysisSession, root: Path | str) -> PathLayout:
    # As it was typed, it may be a directory of the machine that sent the frames.
    for candidate in (Path(root).expanduser().resolve(), root):
        directory = str(candidate).replace("\\", "/").rstrip("/") + "/"
        [(inside_count, total_count)] = session.fetch_rows(
            "SELECT count(*) FILTER (starts_with(source, ?)), count(*) FROM frame_sources", directory
        )
        if inside_count:
            description = f"Frames omitted, because they were not in {directory}"
            return PathLayout(
                root_directory=directory, notes=format_count_notes({description: total_count - inside_count})
            )
    message = f"No frame was read from {root}."
    if example_sources := session.fetch_column("SELECT source FROM frame_sources LIMIT 1"):
        message += f" One was at {example_sources[0]}."
    raise UserError(f"{message} Give --root a directory above it, or omit --root.")


def _infer_common_layout(session: AnalysisSession) -> PathLayout:
    # A prefix of the first and the last path in sort order is a prefix of all.
    path_ranges = session.fetch_rows(
        "SELECT deployment, min(source), max(source) FROM frame_sources WHERE is_absolute GROUP BY ALL"
    )
    if not path_ranges:
        return PathLayout()
    directories_by_name = {name: _find_common_directory([first, last]) for name, first, last in path_ranges}
    common_directory = _find_common_directory(list(directories_by_name.values()))

    has_several_deployments = len(directories_by_name) > 1
    if has_several_deployments and not _can_distinguish_frames(session, common_directory):
        return PathLayout(
            base_directories=[
                BaseDirectory(name, directory, f"{name}/") for name, directory in directories_by_name.items()
            ],
            notes=[
                "No common directory distinguishes the frames, so paths start with the deployment's name."
            ],
        )
    return PathLayout(
        base_directories=[BaseDirectory(name, common_directory, "") for name in directories_by_name],
        notes=[f"Paths start from {common_directory or 'each drive'}; open that directory in Timelapse."],
    )


def _can_distinguish_frames(session: AnalysisSession, base_directory: str) -> bool:
    """Return whether paths from `base_directory` are unique. They are not if cards shared a mount point."""
    if base_directory in ("", "/"):
        return False
    [(has_collisions,)] = session.query_rows("has_path_collisions", directory=base_directory)
    return not has_collisions


def _find_common_directory(paths: Sequence[str]) -> str:
    """Return the longest common prefix of `paths` that ends with a slash, or an empty string."""
    common_prefix = posixpath.commonprefix(paths)
    return common_prefix[: common_prefix.rfind("/") + 1]
