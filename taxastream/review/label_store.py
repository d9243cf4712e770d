"""Writes people's labels to the append-only `labels` table, with compare-and-set and undo."""

import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

from taxastream.core.clock import SYSTEM_CLOCK, Clock
from taxastream.core.workspace import Workspace
from taxastream.domain.records import PersonLabel
from taxastream.review.judgements import Judgement, LabelHistory, read_label_histories, read_rows_of_images
from taxastream.storage.query import open_connection
from taxastream.storage.repositories.annotations import LabelRepository, build_label_row
from taxastream.storage.schemas import Row

_TIME_RESOLUTION = timedelta(microseconds=1)
_WITHDRAWAL = PersonLabel("")


@dataclass
class LabelChange:
    """The outcome of one commit. Each image is in exactly one of the first four fields."""

    changed_ids: set[str] = field(default_factory=set)
    unchanged_ids: set[str] = field(default_factory=set)
    """The images that already had the same labels."""
    superseded: dict[str, Judgement] = field(default_factory=dict)
    """By image id, a judgement that stays, since it is later, or is direct while the labels are inferred."""
    conflicts: dict[str, Judgement] = field(default_factory=dict)
    """By image id, a judgement whose version is not the expected one. Nothing was stored for the image."""
    replaced_judgements: dict[str, Judgement] = field(default_factory=dict)
    """What an undo restores. It includes a judgement that a second author has merely confirmed."""
    current_judgements: dict[str, Judgement] = field(default_factory=dict)
    """The judgement of every image after the commit."""


def store_labels(
    workspace: Workspace,
    labels_by_image: Mapping[str, Sequence[PersonLabel]],
    origin: str,
    *,
    should_answer_audit: bool = True,
) -> int:
    """Call `apply_labels` with no version check, and return the number of changed images."""
    change = apply_labels(workspace, labels_by_image, origin, should_answer_audit=should_answer_audit)
    return len(change.changed_ids)


def apply_labels(
    workspace: Workspace,
    labels_by_image: Mapping[str, Sequence[PersonLabel]],
    origin: str,
    *,
    should_answer_audit: bool = True,
    expected_versions: Mapping[str, str] | None = None,
    clock: Clock = SYSTEM_CLOCK,
) -> LabelChange:
    """Store what each image shows, in one commit. An empty label withdraws the image's judgement.

    Labels without `labelled_at` always take effect, whatever `clock` reads.

    Args:
        should_answer_audit: Whether a direct label answers the audit that drew its image. A label that is
            dated before the draw never does.
        expected_versions: By image id, the `Judgement.version_token` that the reviewer saw. An image with
            another token is a conflict. An image that is not listed is not checked.
    """
    expected_versions = expected_versions or {}

    def build_commit_plan() -> _CommitPlan:
        audit_rows = []
        with open_connection(workspace, ["labels", "audits"]) as connection:
            histories = read_label_histories(connection, labels_by_image)
            if should_answer_audit:
                audit_rows = read_rows_of_images(connection, "audits", labels_by_image)
        audit_rows_by_image = {row["image_id"]: row for row in audit_rows}
        plan = _CommitPlan(origin, clock.now(), histories)
        for image_id, labels in labels_by_image.items():
            if plan.has_version_conflict(image_id, expected_versions.get(image_id)):
                plan.record_conflict(image_id)
            else:
                plan.add_labels(image_id, labels, audit_rows_by_image.get(image_id))
        return plan

    return _commit_labels(workspace, build_commit_plan)


def undo_change(workspace: Workspace, change: LabelChange, *, clock: Clock = SYSTEM_CLOCK) -> LabelChange:
    """Restore the judgements that `change` replaced, with their authors, counts and audit answers.

    Returns:
        The restored images in `changed_ids`, and in `conflicts` those that have been labelled since.
    """

    def build_undo_plan() -> _CommitPlan:
        with open_connection(workspace, ["labels"]) as connection:
            histories = read_label_histories(connection, change.replaced_judgements)
        plan = _CommitPlan("undo", clock.now(), histories)
        for image_id, replaced_judgement in change.replaced_judgements.items():
            if plan.has_version_conflict(image_id, change.current_judgements[image_id].version_token):
                plan.record_conflict(image_id)
            else:
                plan.restore_judgement(image_id, replaced_judgement)
        return plan

    return _commit_labels(workspace, build_undo_plan)


def _commit_labels(workspace: Workspace, build_plan: Callable[[], _CommitPlan]) -> LabelChange:
    """Commit the rows of `build_plan`, which is called again whenever another writer commits first."""
    # `open_connection` rejects a wrong workspace path, before the repository would create a table there.
    with open_connection(workspace, []):
        repository = LabelRepository(workspace.tables)
    return repository.append_planned_rows(build_plan).change


class _CommitPlan:
    """Collects the rows of one commit, and the outcome that they will have."""

    def __init__(self, origin: str, now: datetime, histories: Mapping[str, LabelHistory]) -> None:
        self.rows: list[Row] = []
        self.change = LabelChange()
        self._origin = origin
        self._now = now
        self._histories = histories

    def has_version_conflict(self, image_id: str, expected_version: str | None) -> bool:
        if expected_version is None:
            return False
        return self._histories[image_id].get_current_judgement().version_token != expected_version

    def record_conflict(self, image_id: str) -> None:
        current = self._histories[image_id].get_current_judgement()
        self.change.conflicts[image_id] = current
        self.change.current_judgements[image_id] = current

    def add_labels(self, image_id: str, labels: Sequence[PersonLabel], audit_row: Row | None) -> None:
        labels = _select_effective_labels(labels)
        is_inferred = labels[0].is_inferred
        is_withdrawal = not labels[0].label
        explicit_time = _get_explicit_time(labels)
        history = self._histories[image_id]
        current = history.get_current_judgement()
        previous = history.get_latest_judgement(is_inferred=is_inferred)

        rows = self._build_label_rows(image_id, labels, explicit_time, previous)
        if audit_row and not is_inferred and not _predates_draw(explicit_time, audit_row):
            audit_columns = {column: audit_row[column] for column in ("draw", "inclusion_probability")}
            rows = [row | audit_columns for row in rows]
        proposed = Judgement(() if is_withdrawal else tuple(rows))

        if not self._is_latest_judgement(history, rows, explicit_time):
            self._append_outdated_rows(history, rows, explicit_time)
            self._record_retained_judgement(image_id, current, proposed)
            return

        if _adds_information(proposed, previous) or _is_confirmation(proposed, previous):
            self._append_latest_rows(history, rows, explicit_time)
        else:
            proposed = previous
        if is_withdrawal:
            self._withdraw_judgement(image_id, labels[0].author, is_inferred=True)

        has_direct_judgement = bool(current.rows) and not current.is_inferred
        if is_inferred and has_direct_judgement:
            self._record_retained_judgement(image_id, current, proposed)
        else:
            self._record_new_judgement(image_id, current, proposed)

    def restore_judgement(self, image_id: str, previous: Judgement) -> None:
        history = self._histories[image_id]
        current = history.get_current_judgement()
        # A withdrawal is attributed to the author of the judgement that is undone.
        author = next(iter(current.authors), None)
        if previous.rows:
            self._append_latest_rows(history, previous.rows, None)
        else:
            self._withdraw_judgement(image_id, author, is_inferred=True)
        if previous.is_inferred or not previous.rows:
            self._withdraw_judgement(image_id, author, is_inferred=False)
        self.change.changed_ids.add(image_id)
        self.change.replaced_judgements[image_id] = current
        self.change.current_judgements[image_id] = previous

    def _build_label_rows(
        self,
        image_id: str,
        labels: Sequence[PersonLabel],
        explicit_time: datetime | None,
        previous: Judgement,
    ) -> list[Row]:
        previous_rows = {row["label"]: row for row in previous.rows}
        rows = []
        for label in labels:
            # `label_id` is derived from the time as it was given, so that a repeated import is recognised.
            timed_label = replace(label, labelled_at=explicit_time or self._now)
            row = build_label_row(image_id, timed_label, self._origin)
            row |= {"draw": None, "inclusion_probability": None}
            # Repeating a label does not erase what was known about it.
            for column in ("hierarchy", "individual_count"):
                row[column] = row[column] or previous_rows.get(label.label, {}).get(column)
            rows.append(row)
        return rows

    def _is_latest_judgement(
        self, history: LabelHistory, rows: Sequence[Row], explicit_time: datetime | None
    ) -> bool:
        latest_time = history.get_latest_label_time(is_inferred=rows[0]["is_inferred"])
        if explicit_time is None or latest_time is None:
            return True
        # A file whose label was edited keeps its time, so a tie goes to the later commit.
        if explicit_time.replace(microsecond=0) == latest_time.replace(microsecond=0):
            return True
        if history.label_ids.issuperset(row["label_id"] for row in rows):
            return False
        # A stored time in the future came from a wrong clock, so the commit order decides.
        return explicit_time > latest_time or latest_time > self._now

    def _append_latest_rows(
        self, history: LabelHistory, rows: Collection[Row], explicit_time: datetime | None
    ) -> None:
        """Append `rows` with a `labelled_at` after that of every judgement that they replace."""
        stored_label_ids = history.label_ids
        for row in rows:
            labelled_at = min(explicit_time or self._now, self._now)
            if latest_time := history.get_latest_label_time(is_inferred=bool(row["is_inferred"])):
                labelled_at = max(labelled_at, latest_time + _TIME_RESOLUTION)
            label_id = row["label_id"]
            if explicit_time is None or label_id in stored_label_ids:
                label_id = f"{row['image_id']}-{secrets.token_hex(8)}"
            self.rows.append(row | {"label_id": label_id, "labelled_at": labelled_at})

    def _append_outdated_rows(
        self, history: LabelHistory, rows: Collection[Row], explicit_time: datetime | None
    ) -> None:
        """Keep `rows` as history, since an outdated label can still be evidence of a person."""
        stored_label_ids = history.label_ids
        for row in rows:
            if row["label_id"] not in stored_label_ids:
                self.rows.append(row | {"labelled_at": explicit_time})

    def _withdraw_judgement(self, image_id: str, author: str | None, *, is_inferred: bool) -> None:
        history = self._histories[image_id]
        if history.get_latest_judgement(is_inferred=is_inferred).rows:
            withdrawal = replace(_WITHDRAWAL, author=author, is_inferred=is_inferred)
            self._append_latest_rows(history, [build_label_row(image_id, withdrawal, self._origin)], None)

    def _record_new_judgement(self, image_id: str, replaced: Judgement, replacement: Judgement) -> None:
        self.change.current_judgements[image_id] = replacement
        if replacement.version_token != replaced.version_token:
            self.change.replaced_judgements[image_id] = replaced
        if _adds_information(replacement, replaced):
            self.change.changed_ids.add(image_id)
        else:
            self.change.unchanged_ids.add(image_id)

    def _record_retained_judgement(self, image_id: str, current: Judgement, proposed: Judgement) -> None:
        self.change.current_judgements[image_id] = current
        if proposed.labels == current.labels:
            self.change.unchanged_ids.add(image_id)
        else:
            self.change.superseded[image_id] = current


def _select_effective_labels(labels: Sequence[PersonLabel]) -> list[PersonLabel]:
    """Return one of each label: the direct ones if any, else the inferred ones, else one withdrawal."""
    nonempty_labels = [label for label in labels if label.label]
    if not nonempty_labels:
        return [replace(labels[0], is_inferred=False) if labels else _WITHDRAWAL]
    direct_labels = [label for label in nonempty_labels if not label.is_inferred]
    labels_by_name = {label.label: label for label in direct_labels or nonempty_labels}
    return list(labels_by_name.values())


def _get_explicit_time(labels: Sequence[PersonLabel]) -> datetime | None:
    """Return the latest `labelled_at` of `labels`, in UTC. A time without a zone is in UTC already."""
    times = [label.labelled_at for label in labels if label.labelled_at]
    if not times:
        return None
    return max(time.replace(tzinfo=time.tzinfo or UTC) for time in times).astimezone(UTC)


def _predates_draw(labelled_at: datetime | None, audit_row: Row) -> bool:
    return labelled_at is not None and labelled_at.date() < audit_row["stored_at"].date()


def _adds_information(proposed: Judgement, previous: Judgement) -> bool:
    return (
        proposed.individual_counts != previous.individual_counts
        or proposed.is_inferred != previous.is_inferred
        or (proposed.is_audit_answer and not previous.is_audit_answer)
    )


def _is_confirmation(proposed: Judgement, previous: Judgement) -> bool:
    """Return whether a second author repeats `previous`.

    That is stored, so that the first author's undo cannot remove it.
    """
    has_new_author = not set(proposed.authors) <= set(previous.authors)
    return has_new_author and proposed.is_audit_answer == previous.is_audit_answer
