"""No `.sql` file of the exports depends on what a session has built before it."""

from contextlib import contextmanager
from datetime import UTC, datetime

import pytest

from taxastream.analytics.selection import Selection
from taxastream.analytics.session_factory import connect_analysis_session
from taxastream.core.workspace import Workspace
from taxastream.exports.camtrap_dp import CAMTRAP_DP_CATALOG
from taxastream.exports.dwca import DWCA_CATALOG
from taxastream.exports.ecotaxa import ECOTAXA_CATALOG
from taxastream.exports.folders import FOLDERS_CATALOG
from taxastream.exports.megadetector import MEGADETECTOR_CATALOG
from taxastream.exports.scope import EXPORTS_CATALOG
from tests.support.sql_files import assert_requirable_alone

CATALOGS = [
    EXPORTS_CATALOG,
    CAMTRAP_DP_CATALOG,
    DWCA_CATALOG,
    ECOTAXA_CATALOG,
    FOLDERS_CATALOG,
    MEGADETECTOR_CATALOG,
]
EXPORT_OPTIONS = {
    "blur_degrees": 0.1,
    "blur_uncertainty_m": 1,
    "capture_method": "timeLapse",
    "default_identifier": None,
    "is_validated_only": False,
    "media_mode": "safe",
    "root_directory": None,
    "should_include_people": False,
    "should_list_absences": True,
}


@pytest.mark.parametrize("catalog", CATALOGS, ids=lambda catalog: catalog.directory.name)
def test_each_relation_can_be_required_on_its_own(workspace, catalog):
    @contextmanager
    def open_bound_session():
        with connect_analysis_session(
            Workspace.open(workspace), Selection(), now=datetime.now(UTC), catalog=catalog
        ) as session:
            session.bind(**EXPORT_OPTIONS)
            # Its provider has a session of its own, which would only add time.
            session.load_rows("person_statuses", [])
            yield session

    assert_requirable_alone(catalog, open_bound_session)
