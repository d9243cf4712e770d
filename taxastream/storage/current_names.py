"""The SQL that applies the rows of `taxon_changes` to stored labels."""

import pyarrow as pa

from taxastream.domain.taxon_names import TaxonChange, TaxonNames
from taxastream.storage.predicates import quote_literal
from taxastream_taxonomy.lineages import normalize_name

_LABEL_COLUMN = "get_current_name(label) AS label"
# A roll-up taxon above the label is a name in its lineage, which no change affects.
_SCORE_COLUMNS = f"""{_LABEL_COLUMN}, get_current_name(quorum_label) AS quorum_label,
    if(taxon = label, get_current_name(label), taxon) AS taxon,
    list_transform(member_labels, lambda name: get_current_name(name)) AS member_labels,
    list_transform(top_labels, lambda name: get_current_name(name)) AS top_labels"""

CURRENT_NAME_COLUMNS = {
    "predictions": _SCORE_COLUMNS,
    "detections": _SCORE_COLUMNS,
    "backfill": _SCORE_COLUMNS,
    "labels": _LABEL_COLUMN,
    "audits": "get_current_name(predicted) AS predicted",
    "alerts": "get_current_name(taxon) AS taxon",
}
"""By table, the list of a `SELECT * REPLACE` that gives each label its current name."""


def parse_taxon_changes(rows: pa.Table) -> TaxonNames:
    return TaxonNames(TaxonChange(**row) for row in rows.to_pylist())


def build_current_name_macro(names: TaxonNames) -> str:
    """Return the statement that defines the macro `get_current_name(label)` from `names`."""
    if not names:
        return "CREATE TEMP MACRO get_current_name(label) AS label"
    # DuckDB has no case folding or NFKC, so a spelling is listed under the key of either language.
    names_by_key = {}
    for label, current_name in names.current_names.items():
        names_by_key[normalize_name(label)] = current_name
        names_by_key[" ".join(label.lower().replace("_", " ").replace("-", " ").split())] = current_name
    entries = ", ".join(f"{quote_literal(key)}: {quote_literal(name)}" for key, name in names_by_key.items())
    # Outside a CASE, DuckDB computes this once per distinct value of a dictionary-encoded column.
    label_key = r"trim(regexp_replace(lower(nfc_normalize(label)), '[\s_-]+', ' ', 'g'))"
    return f"CREATE TEMP MACRO get_current_name(label) AS coalesce(MAP {{{entries}}}[{label_key}], label)"
