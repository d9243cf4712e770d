"""The current name of each label, from the log of renames, merges and undos.

Stored rows and models keep the names that they were written with, and are mapped when they are read. The
mapping is idempotent, since a former name is never given to another taxon.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from taxastream_taxonomy.lineages import normalize_name


@dataclass(frozen=True, kw_only=True)
class TaxonChange:
    """A row of the table `taxon_changes`."""

    change_id: str
    """Its position in the log, from 1, padded with zeros."""
    action: Literal["rename", "merge", "undo"]
    old_labels: list[str]
    """The taxa that become `new_label`, which is among them if it existed already."""
    new_label: str | None
    """An undo has one only if the withdrawn name was stored in the meantime. That of a rename then maps the
    name back. That of a merge has no `old_labels`, and keeps the name as a taxon of its own."""
    old_spellings: list[str]
    """The spellings of `old_labels` that were stored at the time, such as `Ceratium sp.` for `ceratium`."""
    undone_change_id: str | None = None
    stored_at: datetime | None = None

    @property
    def number(self) -> int:
        return int(self.change_id)

    @property
    def replaced_labels(self) -> list[str]:
        """`old_labels` without the existing taxon that the others are merged into."""
        return [label for label in self.old_labels if label != self.new_label]

    @property
    def name_keys(self) -> set[str]:
        """The normalized names that the change involves."""
        names = [*self.old_labels, *self.old_spellings, self.new_label]
        return {normalize_name(name) for name in names if name}


class TaxonNames:
    """Maps labels to their current names. It is falsy if no name has changed.

    Attributes:
        changes: The whole log, oldest first.
        active_changes: Those that map names and were not undone.
        current_names: By stored spelling, the current name of each label that a change involves.
    """

    def __init__(self, changes: Iterable[TaxonChange] = ()) -> None:
        self.changes = sorted(changes, key=lambda change: change.number)
        undone_ids = {change.undone_change_id for change in self.changes}
        self.active_changes = [
            change for change in self.changes if change.new_label and change.change_id not in undone_ids
        ]
        self.current_names: dict[str, str] = {}
        for change in self.active_changes:
            self._apply_change(change)
        self._names_by_key = {normalize_name(label): name for label, name in self.current_names.items()}

    def __bool__(self) -> bool:
        return bool(self.current_names)

    def find_current_name(self, label: str) -> str | None:
        """Return the current name of `label` in any letter case, or None if no change involves it."""
        return self._names_by_key.get(normalize_name(label)) if self else None

    def get_current_name(self, label: str) -> str:
        """Return the current name of `label`, which is `label` itself if no change involves it."""
        return self.find_current_name(label) or label

    def is_former_name(self, label: str) -> bool:
        """Return whether `label` now has a name that is more than another spelling of it."""
        return normalize_name(self.get_current_name(label)) != normalize_name(label)

    def list_stored_names(self, label: str) -> list[str]:
        """Return the current name of `label`, and then the spellings under which rows may have stored it."""
        current_name = self.get_current_name(label)
        former_names = [name for name in self.current_names if self.current_names[name] == current_name]
        return list(dict.fromkeys([current_name, *former_names, label]))

    def _apply_change(self, change: TaxonChange) -> None:
        assert change.new_label is not None
        old_keys = set(map(normalize_name, change.old_labels))
        name_keys = change.name_keys
        for label, current_name in self.current_names.items():
            if normalize_name(current_name) in old_keys or normalize_name(label) in name_keys:
                self.current_names[label] = change.new_label
        for label in (*change.old_labels, *change.old_spellings, change.new_label):
            self.current_names[label] = change.new_label
