"""Draws audits: the random samples of images whose human labels correct the counts."""

import secrets
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa

from taxastream.analytics.allocation import compute_inclusion_probabilities, draw_sample_sizes
from taxastream.analytics.selection import Selection
from taxastream.analytics.session import AnalysisSession
from taxastream.analytics.session_factory import ANALYTICS_CATALOG, open_analysis_session
from taxastream.analytics.sql_session import SqlCatalog, SqlSession
from taxastream.core.clock import SYSTEM_CLOCK
from taxastream.core.logging import warn_with_examples
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.media.decoding import open_image
from taxastream.media.hashing import compute_content_hash
from taxastream.storage.query import open_connection
from taxastream.storage.repositories.annotations import AuditRepository
from taxastream.storage.repositories.images import read_stored_images

MAX_AUDIT_IMAGE_COUNT = 100_000

AUDITS_CATALOG = SqlCatalog(
    Path(__file__).with_name("sql") / "audits",
    parent=ANALYTICS_CATALOG,
    parameters={
        "has_unlabelled_images": lambda session: session.has_rows("FROM tallies WHERE NOT is_human_label")
    },
)


def draw_audit(workspace: Workspace, selection: Selection, image_count: int, seed: int | None = None) -> str:
    """Store a draw from the selected images that are neither drawn nor labelled, and return its name."""
    if not 0 < image_count <= MAX_AUDIT_IMAGE_COUNT:
        raise UserError(
            f"An audit must have from 1 to {MAX_AUDIT_IMAGE_COUNT:,} images, not {image_count:,}."
        )
    rng = np.random.default_rng(seed)
    draw_name = f"{SYSTEM_CLOCK.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    with open_analysis_session(workspace, selection, catalog=AUDITS_CATALOG) as session:
        sampled_rows = _sample_images(session, image_count, rng).to_pylist()
    content_hashes = _read_content_hashes(workspace, [row["image_id"] for row in sampled_rows])
    # The sheet is in random order, so that any prefix of it is a random sample too.
    positions = rng.permutation(len(sampled_rows)).tolist()
    audit_rows = [
        {
            **row,
            "audit_id": row["image_id"],
            "draw": draw_name,
            "position": position,
            "content_hash": content_hashes.get(row["image_id"]),
            "since": str(selection.since or datetime.min),
            "until": str(selection.until or datetime.max),
        }
        for row, position in zip(sampled_rows, positions, strict=True)
    ]
    AuditRepository(workspace.tables).append_rows(audit_rows)
    return draw_name


def _sample_images(session: AnalysisSession, image_count: int, rng: np.random.Generator) -> pa.Table:
    """Return a stratified random sample of `audit_candidates`, with each image's inclusion probability."""
    strata = session.query_table("audit_strata")
    if not strata:
        raise UserError("No selected image is left to draw. Classify more images, or widen the selection.")
    stratum_sizes = strata["image_count"].to_numpy()
    probabilities = compute_inclusion_probabilities(
        stratum_sizes, strata["confidence_band"].to_numpy(), strata["cell_index"].to_numpy(), image_count
    )
    sample_sizes = draw_sample_sizes(probabilities, stratum_sizes, rng)
    allocation = strata.append_column("inclusion_probability", [probabilities])
    session.load_rows("audit_allocation", allocation.append_column("sample_size", [sample_sizes]))
    return session.query_table("audit_sample", salt=str(rng.integers(2**62)))


def _read_content_hashes(workspace: Workspace, image_ids: Sequence[str]) -> dict[str, str]:
    """Return the hash of each stored image's original bytes, by which training excludes audited images."""
    return {
        image["image_id"]: image["content_hash"] if image["reduced"] else compute_content_hash(image["bytes"])
        for image in read_stored_images(workspace, image_ids)
    }


def read_pending_audit_sheet(workspace: Workspace, draw: str | None = None) -> pa.Table:
    """Return the unanswered images of `draw`, or of all draws, with an empty column `label` to fill in."""
    with open_connection(workspace, ["audits", "current_labels", "predictions"]) as connection:
        return SqlSession(connection, AUDITS_CATALOG).query_table("audit_sheet", draw=draw)


def check_no_other_sheet_images(image_ids: Sequence[str], output_directory: Path) -> None:
    """Refuse a directory in which `write_audit_images` would give one row number to two images."""
    expected_stems = {_format_file_stem(*numbered_id) for numbered_id in enumerate(image_ids, start=1)}
    for path in sorted(output_directory.glob("[0-9][0-9][0-9][0-9][0-9]_*")):
        if path.stem not in expected_stems:
            raise UserError(
                f"{output_directory} holds the images of another sheet, such as {path.name}, whose row "
                "numbers would be ambiguous. Pass a new directory as --pictures."
            )


def _format_file_stem(row_number: int, image_id: str) -> str:
    return f"{row_number:05}_{image_id}"


def write_audit_images(workspace: Workspace, image_ids: Sequence[str], output_directory: Path) -> None:
    """Write each stored image to a file whose name starts with its row number in `image_ids`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    unwritten_row_numbers = {image_id: row_number for row_number, image_id in enumerate(image_ids, start=1)}
    for image in read_stored_images(workspace, image_ids):
        image_id = image["image_id"]
        stem = _format_file_stem(unwritten_row_numbers.pop(image_id), image_id)
        suffix = (open_image(image["bytes"]).format or "").lower()
        (output_directory / f"{stem}.{suffix}").write_bytes(image["bytes"])
    warn_with_examples(list(unwritten_row_numbers), "images have expired; find them by their source")
