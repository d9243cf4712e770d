"""Each `.sql` file behind the console and `labels import` declares all that it needs."""

from contextlib import contextmanager
from datetime import UTC, datetime

import pytest

from taxastream.analytics.abundance_chart import CHART_CATALOG
from taxastream.analytics.hourly_rollup import HOURLY_ROLLUP_CATALOG
from taxastream.analytics.selection import Selection
from taxastream.analytics.session_factory import connect_analysis_session
from taxastream.core.workspace import Workspace
from taxastream.review.image_matching import LABEL_IMPORT_CATALOG
from taxastream.review.sessions import REVIEW_CATALOG
from taxastream.storage.schemas import IMAGES
from tests.support.sql_files import assert_requirable_alone


@pytest.mark.parametrize(
    "catalog",
    [CHART_CATALOG, HOURLY_ROLLUP_CATALOG, LABEL_IMPORT_CATALOG, REVIEW_CATALOG],
    ids=lambda catalog: catalog.directory.name,
)
def test_each_file_can_be_required_on_its_own(workspace, catalog):
    @contextmanager
    def open_session():
        now = datetime.now(UTC)
        with connect_analysis_session(
            Workspace.open(workspace), Selection(), now=now, catalog=catalog
        ) as session:
            session.bind(data_file_paths=None, model_versions=[], model_deployments=[], deployment=None)
            # Only a review session opens this table.
            session.connection.register("images", IMAGES.empty_table())
            yield session

    assert_requirable_alone(catalog, open_session)
