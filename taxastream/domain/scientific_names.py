"""Parses scientific names out of labels, and normalizes WoRMS and GBIF identifiers."""

import re
from dataclasses import dataclass

from taxastream.domain.label_kinds import infer_label_kind
from taxastream_taxonomy.lineages import normalize_name

WORMS_PREFIX = "urn:lsid:marinespecies.org:taxname:"
GBIF_PREFIX = "https://www.gbif.org/species/"
APHIA_ID_LIMIT = 2_100_000
"""WoRMS's sequential ids are well below this. GBIF's keys for birds and mammals are above."""

ANIMAL_KINGDOM_NAMES = frozenset({"animalia", "metazoa"})
_BOTANICAL_SUFFIXES = ("phyta", "phyceae", "aceae")
_STAGE_OR_PART = re.compile(
    r"\b(naupli(us|i)|larvae?|eggs?|juveniles?|adults?|males?|females?|copepodites?|zoeae?|megalopae?|cypris"
    r"|calyptopis|furcilia|veligers?|pluteus|ephyrae?|cysts?|spores?|colony|colonies|chains?|parts?|heads?"
    r"|tails?|trunks?|legs?|tentacles?|fragments?|nectophores?|gonophores?|bracts?|house|dead|like|multiple"
    r"|others?|juv|fawns?|cal(f|ves)|cubs?|pups?|chicks?|young|type|group|complex)\b"
)
_UNDETERMINED_SPECIES = re.compile(r"(?i)^([^\W\d_]+)[\s_]+spp?\.?$")
_NAME_AND_SUFFIX = re.compile(
    r"([A-Z][a-z]+(?: (?!(?:de|van|von)\b)[a-z][a-z-]+){0,2}) ((?:de |van |von |\()*[A-ZÀ-ÖØ-Þ].*)"
)
# A year, a basionym's author in brackets before another author, or an abbreviation such as "L.".
_AUTHORSHIP = re.compile(r".*[ ,](1[789]|20)\d\d\)?|\(\D+\) \D+|\D*\.\D*")
_SURNAMES = re.compile(r"\(?[^\W\d_]{3,}( (&|et|ex) [^\W\d_]+)?\)?")
_NUMERIC_ID = re.compile(r"(?i)(?:(worms|aphia(?:id)?|gbif)[: ]*)?(\d+)(?:[.,]0+)?")


@dataclass(frozen=True, slots=True)
class ParsedLabel:
    name: str
    """Without authorship, "sp." or a parent that only disambiguates it."""
    parent: str | None = None
    """From EcoTaxa's `Taxon<Parent`."""


def parse_label(label: str) -> ParsedLabel:
    """Split `label` into a name and a parent.

    A life stage or a body part is not split: `nauplii<Copepoda` is not `nauplii<Cirripedia`.
    """
    child, _, parent = (part.strip() for part in label.partition("<"))
    if not parent:
        return ParsedLabel(_remove_qualifiers(label))
    # EcoTaxa writes taxa with a capital letter, and its other categories without.
    if not child[:1].isupper() or is_life_stage_or_part(child) or is_life_stage_or_part(parent):
        return ParsedLabel(label)
    return ParsedLabel(_remove_qualifiers(child), parent)


def is_life_stage_or_part(label: str) -> bool:
    return bool(_STAGE_OR_PART.search(normalize_name(label)))


def remove_possible_author(label: str) -> str:
    """Drop capitalised words after a binomial. Without a year they may be anything, so check the result."""
    match = _NAME_AND_SUFFIX.fullmatch(label)
    if not match or " " not in match[1] or is_life_stage_or_part(match[2]):
        return label
    name, suffix = match.groups()
    return name if _SURNAMES.fullmatch(suffix) and not suffix.isupper() else label


def _remove_qualifiers(label: str) -> str:
    match = _NAME_AND_SUFFIX.fullmatch(label)
    if match and _AUTHORSHIP.fullmatch(match[2]) and not is_life_stage_or_part(match[2]):
        label = match[1]
    return _UNDETERMINED_SPECIES.sub(r"\1", label)


def parse_name_id(text: str, prefix: str = "") -> str:
    """Return a taxon's identifier as it is published.

    Args:
        text: A spreadsheet may have saved a number as `160567.0`.
        prefix: For a number that does not name its own authority, as `gbif:5219243` does.
    """
    match = _NUMERIC_ID.fullmatch(text.strip().lstrip("'"))
    if not match:
        return text
    authority, number = match.groups()
    if authority:
        prefix = GBIF_PREFIX if authority.lower() == "gbif" else WORMS_PREFIX
    return prefix + number


def repair_stored_name_id(name_id: str) -> str:
    """Correct an id of table format 1, which stored every integer as a WoRMS LSID and `160567.0` as typed."""
    match = re.fullmatch(rf"{re.escape(WORMS_PREFIX)}(\d{{1,18}})|(\d{{1,18}})[.,]0+", name_id)
    if not match:
        return name_id
    number = match[1] or match[2]
    return WORMS_PREFIX + number if int(number) < APHIA_ID_LIMIT else number


def infer_is_animal(parsed: ParsedLabel, hierarchy: str | None) -> bool | None:
    """Return None if neither the parent nor a whole EcoTaxa hierarchy tells."""
    names = {normalize_name(name) for name in (parsed.parent or "", *(hierarchy or "").split(">"))}
    if names & ANIMAL_KINGDOM_NAMES:
        return True
    is_botanical = any(name.endswith(_BOTANICAL_SUFFIXES) for name in names)
    return False if is_botanical or names & {"eukaryota", "bacteria"} else None


def infer_scientific_name(label: str, hierarchy: str | None) -> str | None:
    """EcoTaxa and Camtrap DP give taxa by their Latin names, and all else in lower case."""
    if not hierarchy or infer_label_kind(label, hierarchy) != "organism":
        return None
    name = parse_label(label).name.partition("<")[0]
    # The hierarchy may have come with another spelling of the label, and then has the proper one.
    leaf = parse_label(hierarchy.rpartition(">")[2]).name
    if normalize_name(leaf) == normalize_name(name):
        name = leaf
    return name if re.fullmatch(r"[A-Z][a-z]+( [a-z]+){0,2}", name) else None
