"""The `load` service: declares the deployments of a sheet, and classifies each one's memory card."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from taxastream.catalog.deployment_sheet import read_deployment_sheet
from taxastream.core.clock import IntervalTimer
from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.domain.clock_correction import apply_clock_corrections
from taxastream.domain.deployment import Deployment, Deployments
from taxastream.domain.records import Record, build_clock_columns
from taxastream.errors import UserError
from taxastream.models.registry import ModelRegistry
from taxastream.pipeline.cards import Card, CardReader, locate_cards, measure_time_outside_dates
from taxastream.pipeline.duplicates import DuplicateResolver
from taxastream.pipeline.identification import IdentifiedRecord, identify_record
from taxastream.pipeline.local import classify_records
from taxastream.pipeline.metrics import PipelineMetrics
from taxastream.pipeline.model_lookup import ModelLookup, check_model_name
from taxastream.pipeline.stages.planning import identify_with_former_names
from taxastream.sources.base import split_into_batches
from taxastream.sources.scanner import InputScanner
from taxastream.storage.delta_tables import table_exists
from taxastream.storage.repositories.deployments import read_declared_deployments
from taxastream.storage.repository_set import RepositorySet
from taxastream.storage.schemas import PREDICTIONS

_COPY_CHECK_SAMPLE_SIZE = 20
_PREVIEW_BATCH_SIZE = 512


@dataclass(frozen=True, kw_only=True)
class CardPreview:
    """What loading one card would do."""

    card: Card
    image_count: int
    new_count: int
    retimed_count: int
    """Frames that are stored, and now have another time in their metadata."""
    copy_counts: Counter[str]
    """By the name of another deployment, how many of the new images that deployment has too."""
    first_local_time: datetime | None
    last_local_time: datetime | None
    untimed_count: int
    outside_dates_count: int


class CardLoader:
    """The constructor reads the sheet and scans the cards, and raises `UserError` if they do not fit.

    A table or a package that cannot be read does not stop the rest. Call `raise_read_errors` at the end.
    """

    def __init__(
        self,
        workspace: Workspace,
        sheet_path: Path,
        cards_directory: Path | None = None,
        *,
        is_day_first: bool | None = None,
    ) -> None:
        self._workspace = workspace
        sheet_rows = read_deployment_sheet(
            sheet_path,
            read_declared_deployments(workspace),
            ModelRegistry(workspace).list_model_names(),
            is_day_first=is_day_first,
            should_clear_blanks=False,
        )
        root_directory = cards_directory or sheet_path.parent
        self._cards = locate_cards(sheet_rows, root_directory)
        self._scanner = InputScanner(workspace.settings.detection_threshold)
        self._reader = CardReader(self._cards, root_directory, self._scanner)

    def preview_cards(self, sample_size: int | None = None) -> list[CardPreview]:
        """Examine all images, or about `sample_size` of each card, and store nothing."""
        previewer = _CardPreviewer(self._workspace)
        progress_timer = IntervalTimer()
        previews = []
        for card in self._cards:
            previews.append(previewer.preview_card(card, self._reader.read_records(card, sample_size)))
            if progress_timer.is_due():
                logger.info(f"Examined {len(previews):,} of {len(self._cards):,} cards.")
        return previews

    def load_cards(
        self, default_model_name: str, *, should_allow_copies: bool = False, is_isolated: bool = False
    ) -> PipelineMetrics:
        """Declare the deployments and classify their cards, or raise `UserError` before storing anything.

        Args:
            should_allow_copies: Load a card even if another deployment or card has its images too.
            is_isolated: As for `classify_records`.
        """
        if not should_allow_copies:
            _check_no_copies(self.preview_cards(_COPY_CHECK_SAMPLE_SIZE))
        deployments = [card.deployment for card in self._cards]
        model_names = {deployment.model or default_model_name for deployment in deployments}
        check_model_name(self._workspace, default_model_name)
        for model_name in model_names:
            ModelLookup(self._workspace).find_current_model(model_name)
        RepositorySet(self._workspace.tables).declare_deployments(deployments)

        # The full read meets the errors of the preview again.
        self._scanner.read_errors.clear()
        records = chain.from_iterable(self._reader.read_records(card) for card in self._cards)
        return classify_records(
            self._workspace,
            records,
            default_model_name,
            required_model_names=model_names,
            is_isolated=is_isolated,
        )

    def raise_read_errors(self) -> None:
        self._scanner.raise_read_errors()


@dataclass(frozen=True)
class _BatchComparison:
    """How one batch of a card's images relates to the tables and to the earlier cards."""

    new_count: int
    retimed_count: int
    other_deployments_by_id: dict[str, str]


class _CardPreviewer:
    """Compares cards with the tables, and with the cards that it has seen before. It creates no table."""

    def __init__(self, workspace: Workspace) -> None:
        has_tables = table_exists(workspace.tables, "predictions")
        self._repositories = RepositorySet(workspace.tables) if has_tables else None
        self._resolver = DuplicateResolver(self._repositories) if self._repositories else None
        self._first_deployments_by_base_id: dict[str, str] = {}

    def preview_card(self, card: Card, records: Iterable[Record]) -> CardPreview:
        times_by_image_id: dict[str, datetime | None] = {}
        new_count = 0
        retimed_count = 0
        copy_counts: Counter[str] = Counter()
        for batch in split_into_batches(records, _PREVIEW_BATCH_SIZE):
            readable_records = [record for record in batch.inputs if record.data]
            if self._repositories:
                inputs = identify_with_former_names(readable_records, self._repositories)
            else:
                inputs = [identify_record(record) for record in readable_records]
            unseen_inputs = {
                identified.image_id: identified
                for identified in inputs
                if identified.image_id not in times_by_image_id
            }
            for image_id, identified in unseen_inputs.items():
                times_by_image_id[image_id] = identified.record.time or identified.metadata.time

            comparison = self._compare_with_tables_and_earlier_cards(list(unseen_inputs.values()))
            new_count += comparison.new_count
            retimed_count += comparison.retimed_count
            copy_counts.update(comparison.other_deployments_by_id.values())

        local_times = _compute_local_times(times_by_image_id.values(), card.deployment)
        return CardPreview(
            card=card,
            image_count=len(times_by_image_id),
            new_count=new_count,
            retimed_count=retimed_count,
            copy_counts=copy_counts,
            first_local_time=min(local_times, default=None),
            last_local_time=max(local_times, default=None),
            untimed_count=len(times_by_image_id) - len(local_times),
            outside_dates_count=sum(
                1 for time in local_times if measure_time_outside_dates(card.deployment, time)
            ),
        )

    def _compare_with_tables_and_earlier_cards(self, inputs: list[IdentifiedRecord]) -> _BatchComparison:
        if not (self._repositories and self._resolver):
            return _BatchComparison(len(inputs), 0, self._register_card_images(inputs))
        predictions = self._repositories.predictions
        stored_ids = predictions.find_stored_keys([identified.image_id for identified in inputs])
        unstored_inputs = [identified for identified in inputs if identified.image_id not in stored_ids]
        matches = self._resolver.match_after_classification(unstored_inputs)
        retimed_count = sum(1 for match in matches.values() if match.clock_shift)
        new_inputs = [identified for identified in unstored_inputs if identified.image_id not in matches]
        retimed_copies = self._resolver.find_retimed_copies(new_inputs)
        exact_copies = predictions.find_other_deployments([identified.image_id for identified in new_inputs])
        earlier_card_copies = self._register_card_images(new_inputs)
        all_copies = retimed_copies | earlier_card_copies | exact_copies
        return _BatchComparison(len(new_inputs), retimed_count, all_copies)

    def _register_card_images(self, inputs: Sequence[IdentifiedRecord]) -> dict[str, str]:
        """Remember `inputs`. Return, by input id, the deployment of an earlier card with the same image."""
        earlier_deployments: dict[str, str] = {}
        for identified in inputs:
            deployment = identified.record.deployment
            first = self._first_deployments_by_base_id.setdefault(identified.image_id.base_id, deployment)
            if first != deployment:
                earlier_deployments[identified.image_id] = first
        return earlier_deployments


def _compute_local_times(clock_times: Iterable[datetime | None], deployment: Deployment) -> list[datetime]:
    """Apply the deployment's offset and clock corrections as a commit would, and drop missing times."""
    rows = [{"deployment": deployment.name, **build_clock_columns(time)} for time in clock_times]
    corrected = apply_clock_corrections(
        pa.Table.from_pylist(rows, PREDICTIONS), "captured_at", Deployments({deployment.name: deployment})
    )
    return [deployment.convert_to_local(time) for time in pc.drop_null(corrected["captured_at"]).to_pylist()]


def _check_no_copies(previews: Iterable[CardPreview]) -> None:
    for preview in previews:
        if preview.copy_counts:
            raise UserError(
                f"{preview.card.directory} holds images that {', '.join(sorted(preview.copy_counts))} has "
                f"too, so {preview.card.deployment.name} would count them again. Nothing was stored. See "
                "--dry-run, and correct the sheet or pass --allow-copies."
            )
