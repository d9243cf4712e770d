"""Translates the limits of `domain.plausibility` and `domain.instruments` for `checked_samples.sql`.

The predicates are generated so that stored rows and new input are checked against the same limits.
"""

from datetime import datetime, timedelta

from taxastream.domain import plausibility
from taxastream.domain.instruments import INSTRUMENT_TRAITS
from taxastream.storage.predicates import build_equality_predicate, build_in_predicate, quote_literal


def build_implausible_number_flags() -> str:
    """Return a select list with a column `is_bad_FIELD` for each field that has limits."""
    flags = []
    for field_name, limits in plausibility.LIMITS.items():
        predicates = _list_limit_predicates(field_name, limits)
        if field_name == "volume_ml":
            predicates += _list_capacity_predicates()
        flags.append(f"coalesce({' OR '.join(predicates)}, false) AS is_bad_{field_name}")
    return ", ".join(flags)


def _list_limit_predicates(field_name: str, limits: plausibility.Limits) -> list[str]:
    predicates = [f"{field_name} NOT BETWEEN {limits.minimum:e} AND {limits.maximum:e}"]
    for sentinel in limits.sentinels:
        if limits.minimum <= sentinel <= limits.maximum:
            tolerance = abs(sentinel) * plausibility.SENTINEL_TOLERANCE
            predicates.append(f"abs({field_name} - ({sentinel:.17e})) <= {tolerance:e}")
    return predicates


def _list_capacity_predicates() -> list[str]:
    """Return, for each instrument with a capacity, SQL for a directly measured volume above it."""
    is_indirect = build_in_predicate("volume_method", plausibility.INDIRECT_VOLUME_METHODS)
    return [
        f"({build_equality_predicate('instrument', instrument)} AND volume_ml > {traits.max_volume_ml}"
        f" AND NOT coalesce({is_indirect}, false))"
        for instrument, traits in INSTRUMENT_TRAITS.items()
        if traits.max_volume_ml is not None
    ]


def build_implausible_time_predicate() -> str:
    """Return SQL for a sample that ends before it starts, is in the future, or has an impossible date."""
    start_us = "epoch_us(started_at)"
    # `ended_at` is an uncorrected clock reading, like `clock_time`.
    duration_us = "coalesce(epoch_us(ended_at) - epoch_us(clock_time), 0)"
    max_lead_us = plausibility.MAX_CLOCK_LEAD // timedelta(microseconds=1)
    predicates = [
        f"{duration_us} < 0",
        f"{start_us} + {duration_us} > epoch_us(coalesce(stored_at, now())) + {max_lead_us}",
    ]
    for instrument, traits in INSTRUMENT_TRAITS.items():
        if traits.earliest_time:
            is_instrument = build_equality_predicate("instrument", instrument)
            predicates.append(f"({is_instrument} AND {start_us} < {_to_epoch_us(traits.earliest_time)})")
    for clock_epoch in plausibility.CLOCK_EPOCHS:
        window_start_us = _to_epoch_us(clock_epoch - plausibility.MAX_UTC_OFFSET)
        window_end_us = _to_epoch_us(clock_epoch + plausibility.EPOCH_WINDOW)
        predicates.append(f"({start_us} >= {window_start_us} AND {start_us} < {window_end_us})")
    return " OR ".join(predicates)


def build_analysis_time_predicate() -> str:
    """Return SQL for a sample whose source file is timed by its analysis, and not by its collection."""
    return " OR ".join(
        f"({build_equality_predicate('instrument', instrument)}"
        f" AND ends_with(lower(source), {quote_literal(traits.analysis_time_suffix)}))"
        for instrument, traits in INSTRUMENT_TRAITS.items()
        if traits.analysis_time_suffix
    )


def _to_epoch_us(time: datetime) -> int:
    return int(time.timestamp()) * 10**6
