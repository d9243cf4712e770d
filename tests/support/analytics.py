"""Stores survey scenarios in few commits, and shares each analysis of them among tests."""

from datetime import UTC, datetime
from functools import cache

from taxastream.analytics.caveats import list_caveats
from taxastream.analytics.figures import compute_counts
from taxastream.analytics.selection import Selection
from taxastream.analytics.session_factory import open_analysis_session
from taxastream.catalog.deployment_fields import update_deployment_from_text
from taxastream.core.workspace import Workspace
from taxastream.domain.deployment import Deployment
from taxastream.domain.records import PersonLabel, SampleRecord
from taxastream.review.label_store import store_labels
from tests.support.tables import append_rows, open_repositories, store_predictions, store_samples

# The test model knows only plankton, so its labels stand in for mammals.
DEER = "daphnia"
FOX = "cyclops"
TEN_DAYS_IN_MAY = {"start": "2024-05-01", "end": "2024-05-10"}


class Scenario:
    """Collects the rows of several deployments, to store each table's in one commit."""

    def __init__(self):
        self._deployments = []
        self._samples = []
        self._images = []
        self._rejects = []

    def add_deployment(self, name, images=(), **field_texts):
        self._deployments.append(update_deployment_from_text(Deployment(name=name), field_texts))
        self.add_images(name, images)

    def add_images(self, deployment_name, images, **shared_columns):
        """Add tuples of a local time, a label, and optionally a dict of other columns."""
        for capture_time, label, *optional_columns in images:
            columns = {"deployment": deployment_name} | shared_columns | dict(*optional_columns)
            self._images.append((capture_time, label, columns))

    def add_sample(self, deployment_name, sample_id, day, labels, *, columns=None, **sample_fields):
        """Add a water sample at noon UTC, by default of one litre, with one image per label."""
        started_at = datetime.fromisoformat(day).replace(hour=12, tzinfo=UTC)
        fields = {"expected_images": len(labels), "volume_ml": 1000, "pixel_um": 2} | sample_fields
        self._samples.append(SampleRecord(deployment_name, sample_id, started_at=started_at, **fields))
        images = [(started_at, label) for label in labels]
        self.add_images(deployment_name, images, sample_id=sample_id, **(columns or {}))

    def add_rejects(self, deployment_name, sources, reason="it is truncated", **columns):
        for source in sources:
            reject_id = f"{deployment_name}/{source}"
            row = {"reject_id": reject_id, "image_id": reject_id, "source": source, "reason": reason}
            self._rejects.append(row | {"deployment": deployment_name} | columns)

    def store_tables(self, workspace):
        """Return the ids of the images, in the order in which they were added."""
        if self._deployments:
            open_repositories(workspace).declare_deployments(self._deployments)
        if self._samples:
            store_samples(workspace, self._samples)
        if self._rejects:
            append_rows(workspace, "rejects", self._rejects)
        return store_predictions(workspace, "scenario", self._images)


class CachedCounts:
    """Computes the counts and caveats of a read-only workspace once per selection."""

    def __init__(self, workspace):
        self.workspace = Workspace.open(workspace)
        self._analyze_selection = cache(self._compute_counts_and_caveats)

    def select_values(self, site, taxon, column_names, **selection_fields):
        """Return a tuple of the space-separated `column_names` for each row of `site` and `taxon`."""
        selection = Selection(**selection_fields)
        rows, _ = self._analyze_selection(selection)
        return select_taxon_values([row for row in rows if row[selection.per] == site], taxon, column_names)

    def find_caveat(self, phrase, **selection_fields):
        """Return the one caveat that contains `phrase`."""
        _, caveats = self._analyze_selection(Selection(**selection_fields))
        [caveat] = [caveat for caveat in caveats if phrase in caveat]
        return caveat

    def _compute_counts_and_caveats(self, selection):
        with open_analysis_session(self.workspace, selection, should_pool_stations=True) as session:
            return compute_counts(session).to_pylist(), list_caveats(session)


def select_taxon_values(rows, taxon, column_names):
    """Return a tuple of the space-separated `column_names` for each of the `rows` of `taxon`."""
    return [tuple(row[name] for name in column_names.split()) for row in rows if row["taxon"] == taxon]


def store_human_labels(workspace, label_text_by_image):
    """Store labels by image id. `a+b` is two labels of one image, and an empty text withdraws its labels."""
    labels_by_image = {
        image_id: [PersonLabel(label) for label in label_text.split("+")]
        for image_id, label_text in label_text_by_image.items()
    }
    store_labels(Workspace.open(workspace), labels_by_image, "import")
