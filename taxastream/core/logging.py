"""The logger for progress messages and warnings."""

import logging
from collections.abc import Sequence

_MAX_EXAMPLES = 5

logger = logging.getLogger("taxastream")


def warn_with_examples(items: Sequence[str], description: str) -> None:
    """Log "N of the `description`:" with the first few `items`. Log nothing if there are none."""
    if not items:
        return
    lines = [f"{len(items):,} of the {description}:", *items[:_MAX_EXAMPLES]]
    if len(items) > _MAX_EXAMPLES:
        lines.append(f"and {len(items) - _MAX_EXAMPLES:,} more")
    logger.warning("\n  ".join(lines))
