"""Declares and corrects deployments. Stored capture times follow, and each function can be run again."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import pyarrow as pa

from taxastream.catalog.deployment_fields import update_deployment_from_text
from taxastream.core.workspace import Workspace
from taxastream.domain.deployment import ClockCorrection, Deployment
from taxastream.errors import UserError
from taxastream.storage.query import run_query
from taxastream.storage.repositories.deployments import read_declared_deployments
from taxastream.storage.repository_set import RepositorySet

_DEPLOYMENT_LIST_QUERY = """
    SELECT deployment, coalesce(images, 0) AS images, * EXCLUDE (deployment, images)
    FROM (SELECT name AS deployment, * EXCLUDE (name, stored_at) FROM deployments)
    FULL JOIN (SELECT deployment, count(*) AS images FROM predictions GROUP BY ALL) USING (deployment)
    FULL JOIN (SELECT DISTINCT deployment FROM samples) USING (deployment)
    ORDER BY deployment"""


@dataclass(frozen=True)
class SheetImportResult:
    deployment_count: int
    retimed_image_count: int


def list_deployments(workspace: Workspace) -> pa.Table:
    """Return a row for each deployment that is declared, or that has images or samples."""
    return run_query(workspace, _DEPLOYMENT_LIST_QUERY)


def import_deployment_sheet(
    workspace: Workspace, sheet_path: Path, *, is_day_first: bool | None = None
) -> SheetImportResult:
    # The registry loads Pillow, which the other commands of this module do not need.
    from taxastream.catalog.deployment_sheet import read_deployment_sheet
    from taxastream.models.registry import ModelRegistry

    sheet_rows = read_deployment_sheet(
        sheet_path,
        read_declared_deployments(workspace),
        ModelRegistry(workspace).list_model_names(),
        is_day_first=is_day_first,
    )
    retimed_count = RepositorySet(workspace.tables).declare_deployments(
        [row.deployment for row in sheet_rows]
    )
    return SheetImportResult(len(sheet_rows), retimed_count)


def set_deployment_fields(workspace: Workspace, name: str, field_texts: Mapping[str, str]) -> int:
    """Declare or correct the deployment `name`. Return the number of images whose `captured_at` changed."""
    repositories = RepositorySet(workspace.tables)
    deployment = repositories.deployments.load_deployments()[name]
    return repositories.declare_deployments([_apply_field_texts(deployment, field_texts)])


def add_outage(workspace: Workspace, name: str, start_text: str, end_text: str) -> None:
    repositories = RepositorySet(workspace.tables)
    deployment = get_existing_deployment(repositories, name)
    added_outages = _apply_field_texts(deployment, {"outages": f"{start_text} to {end_text}"}).outages
    unique_outages = tuple(dict.fromkeys(deployment.outages + added_outages))
    repositories.declare_deployments([deployment.model_copy(update={"outages": unique_outages})])


def correct_clock(
    workspace: Workspace,
    name: str,
    shown_time: datetime,
    true_time: datetime,
    first_reading: datetime | None = None,
    last_reading: datetime | None = None,
) -> int:
    """Shift a range of clock readings so that `shown_time` becomes `true_time`.

    The correction replaces an earlier one for the same range. A bound of None leaves that end open.

    Returns:
        The number of images whose `captured_at` changed.
    """
    repositories = RepositorySet(workspace.tables)
    deployment = get_existing_deployment(repositories, name)
    shift = deployment.convert_to_local(true_time) - deployment.convert_to_local(shown_time)
    start = first_reading and deployment.convert_to_local(first_reading)
    end = last_reading and deployment.convert_to_local(last_reading)
    corrections = [
        correction
        for correction in deployment.clock_fixes
        if (correction.start, correction.end) != (start, end)
    ]
    corrections.append(ClockCorrection(shift_s=shift.total_seconds(), start=start, end=end))
    return repositories.declare_deployments(
        [deployment.model_copy(update={"clock_fixes": tuple(corrections)})]
    )


def get_existing_deployment(repositories: RepositorySet, name: str) -> Deployment:
    """Return the deployment `name`, or raise `UserError` if it is neither declared nor in any table."""
    deployments = repositories.deployments.load_deployments()
    if name not in deployments and not repositories.has_deployment_rows(name):
        raise UserError(f"There is no deployment {name!r}. `taxastream deployments list` shows them.")
    return deployments[name]


def _apply_field_texts(deployment: Deployment, field_texts: Mapping[str, str]) -> Deployment:
    try:
        return update_deployment_from_text(deployment, field_texts)
    except ValueError as error:
        raise UserError(f"{deployment.name}: {error}.") from error
