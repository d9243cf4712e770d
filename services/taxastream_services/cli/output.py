"""Prints Arrow tables to standard output. PyArrow is imported on use, so that `--help` starts without it."""

import json
import math
import re
import sys
from collections.abc import Iterator
from datetime import date, time
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from taxastream.errors import UserError
from taxastream_services.cli.options import OutputFormat

if TYPE_CHECKING:
    import pyarrow as pa

_JSON_BATCH_ROW_COUNT = 4096
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def print_rows(table: pa.Table, output_format: OutputFormat) -> None:
    if output_format is OutputFormat.JSON:
        _print_json(table)
    elif output_format is OutputFormat.CSV:
        _print_csv(table)
    else:
        _print_aligned_table(table)


def print_nonempty_columns(table: pa.Table, output_format: OutputFormat) -> None:
    """Print like `print_rows`, but omit all-null columns from an aligned table, to save width."""
    if output_format is OutputFormat.TABLE and len(table):
        table = table.select([name for name in table.column_names if table[name].null_count < len(table)])
    print_rows(table, output_format)


def _print_json(table: pa.Table) -> None:
    """Print an array of objects. Only one batch of `table` at a time is converted to Python values."""
    column_names = table.column_names
    for name in column_names:
        if column_names.count(name) > 1:
            raise UserError(
                f"Two columns have the same name {name!r}, and JSON would lose one. Rename it with AS."
            )
    sys.stdout.write("[")
    separator = ""
    for batch in table.to_batches(_JSON_BATCH_ROW_COUNT):
        columns = [map(_convert_to_json_value, column.to_pylist()) for column in batch.columns]
        for values in zip(*columns, strict=True):
            row = dict(zip(column_names, values, strict=True))
            sys.stdout.write(separator + json.dumps(row, ensure_ascii=False))
            separator = ",\n "
    sys.stdout.write("]\n")


def _convert_to_json_value(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, dict):
        return {key: _convert_to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json_value(item) for item in value]
    return str(value)


def _print_csv(table: pa.Table) -> None:
    import pyarrow as pa

    from taxastream.parsing.csv_files import write_csv

    flat_table = pa.table([_flatten_for_csv(column) for column in table.columns], table.column_names)
    sys.stdout.flush()
    write_csv(flat_table, sys.stdout.buffer)


def _flatten_for_csv(column: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    """Return `column`, converted to text if CSV cannot hold its type. Lists and structs become JSON."""
    import pyarrow as pa

    data_type = column.type
    if not (
        pa.types.is_nested(data_type) or pa.types.is_binary(data_type) or pa.types.is_interval(data_type)
    ):
        return column
    texts = [
        json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
        for value in map(_convert_to_json_value, column.to_pylist())
    ]
    return pa.array(texts, pa.string())


def _print_aligned_table(table: pa.Table) -> None:
    columns = [
        _format_aligned_column(name, column)
        for name, column in zip(table.column_names, table.columns, strict=True)
    ]
    sys.stdout.writelines("  ".join(cells).rstrip() + "\n" for cells in zip(*columns, strict=True))


def _format_aligned_column(column_name: str, column: pa.ChunkedArray) -> Iterator[str]:
    """Yield the heading and then each cell, all padded to one width. Numbers are aligned to the right."""
    import pyarrow as pa

    data_type = column.type
    if pa.types.is_string(data_type) or (pa.types.is_primitive(data_type) and data_type != pa.null()):
        # Most columns repeat a few values, each of which is then formatted only once.
        encoded_column = column.combine_chunks().dictionary_encode("encode")
        values = encoded_column.dictionary
        value_indices = encoded_column.indices.to_numpy()
    else:
        values = column
        value_indices = range(len(column))
    texts = [column_name, *map(_format_table_cell, values.to_pylist())]
    width = max(map(len, texts))
    is_numeric = (
        pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_decimal(data_type)
    )
    heading, *cells = (text.rjust(width) if is_numeric else text.ljust(width) for text in texts)
    yield heading
    yield from map(cells.__getitem__, value_indices)


def _format_table_cell(value: Any) -> str:
    if isinstance(value, bytes):
        return f"({len(value):,} bytes)"
    value = _convert_to_json_value(value)
    if value is None:
        return ""
    if isinstance(value, float):
        # Twelve digits keep a large sum whole, and drop its rounding error.
        significant_digits = 4 if abs(value) < 1000 else 12
        return f"{value:.{significant_digits}g}"
    # A control character in a file name could otherwise move the cursor.
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], str(value))
