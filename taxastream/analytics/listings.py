"""Lists a workspace's samples and shared images as an analysis sees them."""

import pyarrow as pa

from taxastream.analytics.selection import Selection
from taxastream.analytics.session_factory import open_analysis_session
from taxastream.core.workspace import Workspace


def list_samples(workspace: Workspace, selection: Selection) -> pa.Table:
    """Return one row per selected sample, with why it is excluded and which of its values were not used."""
    with open_analysis_session(workspace, selection) as session:
        return session.query_table("sample_report")


def list_shared_images(workspace: Workspace) -> pa.Table:
    """Return one row per pair of deployments that hold the same images."""
    with open_analysis_session(workspace, Selection()) as session:
        return session.fetch_table("FROM shared_images ORDER BY ALL")
