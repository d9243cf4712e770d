"""`labels import`: reads a file of people's labels, matches its records to stored images, and stores them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from taxastream.catalog.label_resolver import LabelResolver
from taxastream.catalog.taxa import load_workspace_resolver
from taxastream.core.logging import logger, warn_with_examples
from taxastream.core.workspace import Workspace
from taxastream.domain.records import ImageRecord, PersonLabel
from taxastream.errors import UserError
from taxastream.review.event_labels import infer_event_labels
from taxastream.review.image_matching import StoredImage, match_records_to_images
from taxastream.review.judgements import Judgement
from taxastream.review.label_readers.formats import read_label_records
from taxastream.review.label_readers.record import LabelRecord
from taxastream.review.label_store import LabelChange, apply_labels
from taxastream.storage.query import open_connection
from taxastream.storage.repositories.annotations import ScreeningRepository, build_screening_rows
from taxastream_taxonomy.lineages import normalize_name


class LabelImportResult(NamedTuple):
    image_count: int
    """The number of images for which the file's labels now hold."""
    changed_count: int
    """How many of them had other labels before, or none."""


def import_labels(
    workspace: Workspace, path: Path, deployment: str | None = None, default_author: str | None = None
) -> LabelImportResult:
    """Store the labels in `path`.

    Args:
        deployment: If given, only images of this deployment are matched.
        default_author: The author of the labels for which the file names none.
    """
    resolver = load_workspace_resolver(workspace)
    records = list(read_label_records(path, resolver))
    with open_connection(workspace, ["predictions", "deployments", "image_aliases"]) as connection:
        images = match_records_to_images(connection, records, deployment)
        matches = [(record, image) for record, image in zip(records, images, strict=True) if image]
        labels_by_image = infer_event_labels(connection, matches)
    # Screenings are stored first, since a label alone would make a restricted frame public.
    _store_screenings(workspace, matches)
    _check_unmatched_records(path, records, images)

    for record, image in matches:
        if record.labels:
            labels_by_image.setdefault(image.image_id, []).extend(record.labels)
    merged_labels = {
        image_id: _merge_labels_by_taxon(labels, resolver, default_author)
        for image_id, labels in labels_by_image.items()
    }
    warn_with_examples(
        [image_id for image_id, labels in merged_labels.items() if len(labels) > 1],
        "images have several labels, and count once for each",
    )
    change = apply_labels(workspace, merged_labels, "import")
    _check_superseded_labels(path, change)
    changed_count = len(change.changed_ids)
    return LabelImportResult(changed_count + len(change.unchanged_ids), changed_count)


def _store_screenings(workspace: Workspace, matches: Sequence[tuple[LabelRecord, StoredImage]]) -> None:
    rows = []
    for record, image in matches:
        if record.screenings:
            image_record = ImageRecord(image.deployment, image.source, b"", screenings=record.screenings)
            rows += build_screening_rows(image.image_id, image_record)
    if not rows:
        return
    new_rows = ScreeningRepository(workspace.tables).append_rows(rows)
    if image_count := len(new_rows["image_id"].unique()):
        logger.info(f"{image_count:,} images are marked as not public, or as showing a person or a vehicle.")


def _check_unmatched_records(
    path: Path, records: Sequence[LabelRecord], images: Sequence[StoredImage | None]
) -> None:
    """Warn of the labelled records that have no image, and raise `UserError` if none has one."""
    labelled_count = sum(1 for record in records if record.labels)
    if not labelled_count:
        raise UserError(
            f"{path} holds no label that a person has given. Fill some in, or validate them in the program "
            "that wrote it."
        )
    unmatched_records = [
        record for record, image in zip(records, images, strict=True) if record.labels and not image
    ]
    if len(unmatched_records) == labelled_count:
        raise UserError(
            f"None of the images in {path} is stored, such as {unmatched_records[0].paths[-1]}. "
            "Classify them first, or check their paths, deployments and times."
        )
    warn_with_examples(
        [f"{record.file_position}: {record.paths[-1]}" for record in unmatched_records],
        "labels are skipped, since their images are not stored, or not in the given deployment",
    )


def _merge_labels_by_taxon(
    labels: Sequence[PersonLabel], resolver: LabelResolver, default_author: str | None
) -> list[PersonLabel]:
    """Return one label per taxon. A group may be split into rows by sex or age, so their counts add up."""
    if len(labels) == 1:
        return [replace(labels[0], author=labels[0].author or default_author)]
    labels_by_taxon = defaultdict(list)
    for label in labels:
        canonical_label = resolver.resolve_label(None, label.label, label.hierarchy).label
        if resolver.names.is_former_name(label.label):
            # Merged labels are stored apart, so that an undo separates them.
            canonical_label = label.label
        labels_by_taxon[normalize_name(canonical_label)].append(label)
    merged_labels = []
    for taxon_labels in labels_by_taxon.values():
        last_label = taxon_labels[-1]
        author = last_label.author or default_author
        total_count = sum(label.individual_count or 0 for label in taxon_labels)
        merged_labels.append(replace(last_label, author=author, individual_count=total_count or None))
    return merged_labels


def _check_superseded_labels(path: Path, change: LabelChange) -> None:
    """Warn of the labels that do not take effect, and raise `UserError` if that is all of them."""
    descriptions = [
        _describe_retained_judgement(image_id, judgement) for image_id, judgement in change.superseded.items()
    ]
    cause = "have a later judgement, or a direct label where the file's is inferred from an event"
    if descriptions and not (change.changed_ids or change.unchanged_ids):
        raise UserError(
            f"No label in {path} takes effect, since its images {cause}: {descriptions[0]}. "
            "To override them, import a CSV of image_id and label, without labelled_at."
        )
    warn_with_examples(descriptions, f"images do not take the file's label, since they {cause}")


def _describe_retained_judgement(image_id: str, judgement: Judgement) -> str:
    labels = " and ".join(judgement.labels) or "unlabelled"
    attributions = "".join(f", by {author}" for author in judgement.authors)
    return f"{image_id} stays {labels}{attributions}"
