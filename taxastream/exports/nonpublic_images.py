"""Lists the images that exports withhold, and finds those whose files an earlier export contains."""

import zipfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import pyarrow as pa

from taxastream.analytics.selection import Selection
from taxastream.analytics.session_factory import open_analysis_session
from taxastream.core.workspace import Workspace
from taxastream.domain.image_id import ImageId
from taxastream.errors import UserError
from taxastream.exports.scope import EXPORTS_CATALOG


def list_nonpublic_images(
    workspace: Workspace, deployments: Sequence[str] = (), export_path: Path | None = None
) -> pa.Table:
    """Return `image_id`, `deployment`, `captured_at`, `status` and `source` of each image that is not public.

    Args:
        deployments: By default, all.
        export_path: A Camtrap DP or EcoTaxa export. Only the images whose files it contains are listed.
    """
    exported_base_ids = set() if export_path is None else _read_exported_base_ids(export_path)
    selection = Selection(by="all", deployments=deployments)
    with open_analysis_session(workspace, selection, catalog=EXPORTS_CATALOG) as session:
        session.load_rows("exported_base_ids", [(base_id,) for base_id in exported_base_ids])
        session.bind(is_limited_to_export=export_path is not None)
        return session.query_table("nonpublic_image_report")


def _read_exported_base_ids(export_path: Path) -> set[str]:
    """Return the base ids in the export's file names. A blurred deployment's have no deployment hash."""
    if export_path.is_dir():
        file_names = [path.name for path in export_path.rglob("*")]
    elif zipfile.is_zipfile(export_path):
        with zipfile.ZipFile(export_path) as archive:
            file_names = archive.namelist()
    else:
        raise UserError(
            f"{export_path} is neither a directory nor a zip file. Give a Camtrap DP or EcoTaxa export."
        )
    image_ids = (ImageId.parse(PurePosixPath(file_name).stem) for file_name in file_names)
    return {image_id.base_id for image_id in image_ids if image_id}
