"""Parses names, numbers and coordinates from table cells. Invalid text raises ValueError."""

import math
import re
import unicodedata

_DIGIT_GROUP_SPACING = re.compile(r"[\s'\N{RIGHT SINGLE QUOTATION MARK}]")
# 1,250 or 1.250
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}(?P<separator>[.,])\d{3}")
# 1,250,000 or 1.250,5: a second separator shows that the first one groups thousands.
_GROUPED_NUMBER = re.compile(r"[+-]?\d{1,3}(?P<separator>[.,])\d{3}(\1\d{3})*(\1\d{3}|(?!\1)[.,]\d+)")
_UNSIGNED_NUMBER = re.compile(r"\d*[.,]?\d+(?:E[+-]?\d+)?", re.ASCII)
# A letter that is no compass direction, a parenthesis, or a minus sign inside the text.
_INVALID_IN_DEGREES = re.compile(r"[A-DF-MO-RT-VX-Z(]|[^E]-")
_NEGATIVE_DEGREES = re.compile("^-|[SW]")


def clean_name(text: str) -> str:
    """Return `text` in Unicode NFC with collapsed whitespace, so that identical-looking names are equal."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def clean_cell(text: str) -> str:
    """Strip whitespace and a spreadsheet's leading text quote, and convert typographic minus signs to `-`."""
    return text.strip().lstrip("'").replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-")


def parse_number(text: str, ambiguous_separators: str = "") -> float:
    """Parse a finite number with a decimal point or comma, optional digit grouping and an optional `%`.

    Args:
        ambiguous_separators: Characters that are rejected as the only separator before exactly three
            digits, because they could group thousands.
    """
    number_text = _DIGIT_GROUP_SPACING.sub("", clean_cell(text))
    ambiguous_match = _AMBIGUOUS_NUMBER.fullmatch(number_text)
    if ambiguous_match and ambiguous_match["separator"] in ambiguous_separators:
        raise ValueError(
            f"{text!r} could have thousands or decimals; remove the separator, or add a fourth decimal"
        )
    if grouped_match := _GROUPED_NUMBER.fullmatch(number_text):
        number_text = number_text.replace(grouped_match["separator"], "")
    try:
        number = float(number_text.removesuffix("%").replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{text!r} is not a number; write it like 12.5")
    return number / 100 if number_text.endswith("%") else number


def parse_degrees(text: str) -> float:
    """Parse decimal degrees, or degrees, minutes and seconds, with a sign or a compass letter."""
    degrees_text = clean_cell(text).upper()
    components = [parse_number(component) for component in _UNSIGNED_NUMBER.findall(degrees_text)]
    is_sexagesimal = 1 <= len(components) <= 3 and all(component < 60 for component in components[1:])
    if _INVALID_IN_DEGREES.search(degrees_text) or not is_sexagesimal:
        raise ValueError(f"{text!r} is not in degrees; write it like -8.68 or 8°40'48\" W")
    sign = -1 if _NEGATIVE_DEGREES.search(degrees_text) else 1
    return sign * sum(component / 60**index for index, component in enumerate(components))
