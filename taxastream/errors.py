"""Exceptions for invalid input, and helpers for their messages. Any other exception is a bug."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

_MAX_REPORTED_VALIDATION_ERRORS = 5
_ANSI_COLOR_CODE = re.compile(r"\x1b\[[\d;]*m")


class UserError(Exception):
    """An error that the user can correct. The message names the input, the cause and the remedy."""


class BadImageError(Exception):
    """One input cannot be classified. The message becomes its `reason` in `rejects`."""


def check_format_version(subject: object, found_version: int, supported_version: int) -> None:
    """Raise `UserError` if `subject` was written by a newer release."""
    if found_version > supported_version:
        raise UserError(
            f"{subject} has format {found_version}, and this release reads up to {supported_version}. "
            "Upgrade taxastream."
        )


def format_validation_error(error: ValidationError) -> str:
    """Format pydantic's errors as one line, without the input values, which may be long or secret."""
    descriptions = []
    for detail in error.errors()[:_MAX_REPORTED_VALIDATION_ERRORS]:
        if detail["type"] == "extra_forbidden":
            cause = "not a known name"
        else:
            cause = detail["msg"].removeprefix("Value error, ")
        field_path = ".".join(map(str, detail["loc"]))
        descriptions.append(f"{field_path}: {cause}" if field_path else cause)
    return "; ".join(descriptions)


def get_first_line(error: BaseException) -> str:
    """Return the first line of the error's message, ending in a period."""
    return _split_message_lines(error)[0]


def get_last_line(error: BaseException) -> str:
    """Return the last line of the message. In an error from another process it follows the traceback."""
    return _split_message_lines(error)[-1]


def _split_message_lines(error: BaseException) -> list[str]:
    message = _ANSI_COLOR_CODE.sub("", str(error)).strip() or type(error).__name__
    return [line.strip().rstrip(".") + "." for line in message.splitlines()]
