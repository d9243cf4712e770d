"""The repositories of the core tables, and the corrections that span several of them.

Delta has no transaction across tables. So each correction orders its commits such that it can be run
again after a crash.
"""

from collections.abc import Collection, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from taxastream.core.clock import SYSTEM_CLOCK, Clock
from taxastream.core.workspace import StorageLocation
from taxastream.domain.clock_correction import apply_clock_corrections
from taxastream.domain.deployment import Deployment, Deployments
from taxastream.domain.records import SampleRecord
from taxastream.storage.keyed_table import MAX_REVISION_ROWS, KeyedDeltaTable, Revision
from taxastream.storage.predicates import (
    build_equality_predicate,
    build_in_predicate,
    build_prefix_range_predicate,
)
from taxastream.storage.repositories.aliases import Alias, AliasRepository
from taxastream.storage.repositories.annotations import (
    AuditRepository,
    LabelRepository,
    ScreeningRepository,
    TaxonRepository,
)
from taxastream.storage.repositories.deployments import DeploymentRepository
from taxastream.storage.repositories.images import ImageRepository
from taxastream.storage.repositories.predictions import DetectionRepository, PredictionRepository
from taxastream.storage.repositories.rejects import RejectRepository
from taxastream.storage.repositories.samples import SampleRepository, infer_deployment
from taxastream.storage.schemas import Row, get_key_column


class RepositorySet:
    """An instance is not thread-safe. The arguments are those of `KeyedDeltaTable`."""

    def __init__(
        self,
        location: StorageLocation,
        *,
        should_create: bool = True,
        clock: Clock = SYSTEM_CLOCK,
        max_revision_rows: int = MAX_REVISION_ROWS,
    ) -> None:
        def open_repository[Repository: KeyedDeltaTable](repository_type: type[Repository]) -> Repository:
            return repository_type(
                location, should_create=should_create, clock=clock, max_revision_rows=max_revision_rows
            )

        self.location = location
        # `predictions` is created last, so if it exists, the others do.
        self.aliases = open_repository(AliasRepository)
        self.screenings = open_repository(ScreeningRepository)
        self.taxa = open_repository(TaxonRepository)
        self.deployments = open_repository(DeploymentRepository)
        self.audits = open_repository(AuditRepository)
        self.labels = open_repository(LabelRepository)
        self.samples = open_repository(SampleRepository)
        self.detections = open_repository(DetectionRepository)
        self.rejects = open_repository(RejectRepository)
        self.images = open_repository(ImageRepository)
        self.predictions = open_repository(PredictionRepository)

    # Deployments

    def declare_deployments(self, deployments: Sequence[Deployment]) -> int:
        """Store `deployments`, and recompute the times of their samples and images.

        Return the number of images whose `captured_at` changed.
        """
        self.deployments.store_deployments(deployments)
        all_deployments = self.deployments.load_deployments()
        predicate = build_in_predicate("deployment", [deployment.name for deployment in deployments])
        _recompute_times(self.samples, "started_at", predicate, all_deployments)
        return _recompute_times(self.predictions, "captured_at", predicate, all_deployments)

    def declare_deployments_from_samples(self, samples: Sequence[SampleRecord]) -> None:
        """Declare the deployments that `samples` describe and that have no dates yet."""
        declared_deployments = self.deployments.load_deployments()
        inferred_deployments = []
        for sample in samples:
            deployment = infer_deployment(sample, declared_deployments[sample.deployment])
            if deployment is not None:
                inferred_deployments.append(deployment)
        if inferred_deployments:
            self.declare_deployments(inferred_deployments)

    def has_deployment_rows(self, deployment_name: str) -> bool:
        """Return whether the deployment has a sample, a prediction or a reject."""
        predicate = build_equality_predicate("deployment", deployment_name)
        repositories = (self.samples, self.predictions, self.rejects)
        return any(repository.read_rows(predicate, ["deployment"]) for repository in repositories)

    def move_deployment_rows(self, old_name: str, target: Deployment) -> None:
        """Move the samples, predictions, rejects and audits of `old_name` to `target`, and declare it."""
        predicate = build_equality_predicate("deployment", old_name)
        # A sample's key includes its deployment, so it is copied first and removed last.
        self.samples.copy_to_deployment(old_name, target.name)
        self.predictions.set_column_value(predicate, "deployment", target.name)
        self.rejects.set_column_value(predicate, "deployment", target.name)
        self.audits.rename_deployment(old_name, target.name)
        self.declare_deployments([target])
        self.samples.remove_rows(predicate)

    # Samples

    def store_samples(self, samples: Sequence[SampleRecord]) -> None:
        """Add or update `samples`, after declaring the deployments that they describe."""
        if not samples:
            return
        self.declare_deployments_from_samples(samples)
        self.samples.upsert_samples(samples, self.deployments.load_deployments())

    def edit_samples(self, names: Collection[str], deployment_name: str | None, values: Row) -> int:
        """Set `values` in the samples or hauls of these names, and return the number of rows.

        The values are kept when a sample's files are sent again.
        """
        load_deployments = self.deployments.load_deployments
        return self.samples.apply_manual_edit(names, deployment_name, values, load_deployments)

    def remove_empty_samples(self, deployment_and_sample_ids: Collection[tuple[str, str]]) -> None:
        """Remove each of these (deployment name, sample id) pairs to which no prediction belongs."""
        for deployment_name, sample_id in deployment_and_sample_ids:
            is_in_deployment = build_equality_predicate("deployment", deployment_name)
            predicate = f"{is_in_deployment} AND {build_equality_predicate('sample_id', sample_id)}"
            if not self.predictions.read_rows(predicate, ["image_id"]):
                self.samples.remove_rows(predicate)

    # Images

    def update_predictions(self, updates: Mapping[str, Row]) -> None:
        """Set columns of stored predictions, by image id, and recompute `captured_at` where any changed."""
        # Most images are only being sent again, so their whole rows are not read.
        columns = sorted({"image_id"}.union(*updates.values()))
        stored_values = self.predictions.read_by_keys(updates, columns).to_pylist()
        changed_ids = [row["image_id"] for row in stored_values if row | updates[row["image_id"]] != row]

        def apply_updates(stored_rows: pa.Table) -> Revision:
            updated_rows = [row | updates[row["image_id"]] for row in stored_rows.to_pylist()]
            changed_rows = pa.Table.from_pylist(updated_rows, stored_rows.schema)
            deployments = self.deployments.load_deployments()
            return Revision(apply_clock_corrections(changed_rows, "captured_at", deployments))

        self.predictions.revise_by_keys(changed_ids, apply_updates)

    def merge_images(self, replacement_ids: Mapping[str, str]) -> None:
        """Remove each key's image, and give its labels and screenings to the image that replaces it.

        The removed id becomes an alias, so the same input is recognized if it is sent again.
        """
        if not replacement_ids:
            return
        removed_ids = self.predictions.find_stored_keys(replacement_ids)
        if not removed_ids:
            return
        target_ids = {image_id: replacement_ids[image_id] for image_id in removed_ids}
        self.labels.copy_to_images(target_ids)
        self.screenings.copy_to_images(target_ids)
        removed_rows = self.predictions.read_by_keys(removed_ids, ["image_id", "source"]).to_pylist()
        self.aliases.store_aliases(
            Alias(row["image_id"], target_ids[row["image_id"]], source=row["source"]) for row in removed_rows
        )
        self.detections.remove_rows(build_in_predicate("image_id", removed_ids))
        self.predictions.remove_keys(removed_ids)

    def remove_duplicate_rows(self, image_ids: Collection[str]) -> None:
        """Remove the rejects and uncommitted detections of duplicates, which never get a prediction."""
        if not image_ids:
            return
        is_duplicate = build_in_predicate("image_id", image_ids)
        for repository in (self.rejects, self.detections):
            # Their keys start with the image id, and only the key has file statistics.
            key_column = get_key_column(repository.table_name)
            key_range = build_prefix_range_predicate(key_column, min(image_ids), max(image_ids))
            repository.remove_rows(f"{key_range} AND {is_duplicate}")


def _recompute_times(
    repository: KeyedDeltaTable, time_column: str, predicate: str, deployments: Deployments
) -> int:
    """Recompute `time_column` from the stored clock readings. Return the number of changed rows."""

    def correct_times(stored_rows: pa.Table) -> Revision:
        corrected_rows = apply_clock_corrections(stored_rows, time_column, deployments)
        is_changed = pc.not_equal(corrected_rows[time_column], stored_rows[time_column])
        return Revision(corrected_rows.filter(is_changed))

    # An append that commits after the fence has seen the new declarations.
    repository.fence_writers()
    return repository.revise_in_chunks(predicate, correct_times)
