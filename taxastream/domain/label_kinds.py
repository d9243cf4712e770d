"""Classifies a label as an organism, an unidentified object, a non-living object or a person."""

import re
from typing import Literal, get_args

from taxastream.domain.person_terms import is_camera_handling_label, is_person_label, split_phrases
from taxastream_taxonomy.lineages import normalize_name

LabelKind = Literal["organism", "unidentified", "non-living", "human"]
EMPTY_LABEL = "empty"
HUMAN_LABEL = "human"
VEHICLE_LABEL = "vehicle"
UNCLASSIFIED = "unclassified"
"""The `route` of an image that was stored with no model, and the `taxon` and `kind` of its count."""

# Some words also name animals, as in "bubble snail" and the beaver, Castor fiber.
_NON_LIVING = re.compile(
    r"\b(detritus|debris|dirt|art[ei]facts?|bad ?focus|no[nt] ?living|exuviae?|f(a?e)cal pellets?|fa?eces"
    r"|micro ?plastics?)\b"
    r"|\b(skins?|mou?lts?|bubbles?|beads?|(?<!castor )fib(er|re)s?|plastics?)\d*$"
    r"|^(empty|blank|nothing|no animal|false trigger|misfired?|background|sand|blurry|duplicate"
    r"|leer|vide|vac[ií][oa]|vazi[oa]|vuoto|leeg)$"
)
_VEHICLE = re.compile(
    r"(.* )?(vehicles?|cars?|trucks?|(motor ?)?(bikes?|cycles?)|bicycles?|snowmobiles?|tractors?|atvs?)\d*"
    r"|quad|utv|ohv|van|bus|boat|auto|fahrzeuge?|fahrrad|vehicules?|voiture|velo|vehiculos?|coche|veiculos?"
    r"|veicol[oi]|voertuig"
)
_UNIDENTIFIED = re.compile(
    r"^(unknown|unidentifi(ed|able)|unclassified|unid|undefined|indet)\b"
    r"|^(others?|mix|misc|t\d{3}|no ?id|no cv result)$"
)
KINDS_BY_SPELLING: dict[str, LabelKind] = {
    "organism": "organism",
    "animal": "organism",
    "unidentified": "unidentified",
    "unknown": "unidentified",
    "non living": "non-living",
    "nonliving": "non-living",
    "not living": "non-living",
    "human": "human",
    "person": "human",
}


def infer_label_kind(label: str, hierarchy: str | None = None) -> LabelKind:
    """Infer the kind from conventional words in `label`, and from the root of its EcoTaxa `hierarchy`."""
    leaf = label.partition("<")[0]
    name = normalize_name(leaf)
    root = normalize_name((hierarchy or "").partition(">")[0])
    if is_person_label(leaf) or is_camera_handling_label(leaf):
        return "human"
    if root == "not living" or _NON_LIVING.search(name) or _VEHICLE.fullmatch(name):
        return "non-living"
    if is_vehicle_label(leaf) and len(split_phrases(leaf)) == 1:
        return "non-living"
    if root == "temporary" or _UNIDENTIFIED.search(name):
        return "unidentified"
    return "organism"


def is_vehicle_label(label: str) -> bool:
    return any(_VEHICLE.fullmatch(" ".join(words)) for words in split_phrases(label))


def parse_label_kind(cell: str) -> LabelKind:
    """Parse a kind as users write it in a sheet of taxa, or raise ValueError."""
    if kind := KINDS_BY_SPELLING.get(normalize_name(cell)):
        return kind
    raise ValueError(f"{cell!r} is not a kind; write one of {', '.join(get_args(LabelKind))}")
