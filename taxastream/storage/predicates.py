"""Builds SQL predicates as text, since Delta binds no parameters. They are also valid in DuckDB."""

from collections.abc import Collection

MAX_CHARACTER = "\U0010ffff"
"""Sorts after every key."""

_MAX_RANGES_PER_PREDICATE = 32


def quote_literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def build_equality_predicate(column: str, value: str) -> str:
    return f"{column} = {quote_literal(value)}"


def build_range_predicate(column: str, min_value: str, max_value: str) -> str:
    """Match the inclusive range."""
    return f"{column} >= {quote_literal(min_value)} AND {column} <= {quote_literal(max_value)}"


def build_in_predicate(column: str, values: Collection[str]) -> str:
    """Match `values`, which must not be empty. The redundant range lets Delta skip whole files."""
    range_predicate = build_range_predicate(column, min(values), max(values))
    return f"{range_predicate} AND {column} IN ({', '.join(map(quote_literal, values))})"


def build_prefix_range_predicate(column: str, min_prefix: str, max_prefix: str) -> str:
    """Match the keys that consist of a prefix in the inclusive range, a `-` and a suffix."""
    # "." is the character after "-".
    return f"({column} > {quote_literal(min_prefix)} AND {column} < {quote_literal(max_prefix + '.')})"


def build_prefix_predicate(column: str, prefixes: Collection[str]) -> str:
    """Match the keys that start with one of `prefixes` and a `-`. All prefixes must have one length.

    The predicate uses ranges, so that Delta can skip files.
    """
    if len(prefixes) <= _MAX_RANGES_PER_PREDICATE:
        ranges = [build_prefix_range_predicate(column, prefix, prefix) for prefix in prefixes]
        return f"({' OR '.join(ranges)})"
    min_prefix = min(prefixes)
    range_predicate = build_prefix_range_predicate(column, min_prefix, max(prefixes))
    return f"{range_predicate} AND {build_in_predicate(f'left({column}, {len(min_prefix)})', prefixes)}"
