"""Writes Arrow data as CSV with vectorized kernels, and escapes text that a spreadsheet would execute."""

import re
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

_FORMULA_PREFIX = r"^([=+\-@\t\r])"
_ROWS_PER_BATCH = 32_768
_THREAD_COUNT = 4


def unescape_formula(cell: str) -> str:
    """Remove the leading quote that `write_csv` adds to text that starts like a spreadsheet formula."""
    return cell[1:] if cell.startswith("'") and re.match(_FORMULA_PREFIX, cell[1:]) else cell


def write_csv(
    rows: pa.Table | pa.RecordBatchReader, file: BinaryIO, delimiter: str = ",", *, has_header: bool = True
) -> None:
    """Write columns of strings, numbers, booleans and timestamps. Cells are quoted only where necessary."""
    if has_header:
        file.write(_encode_csv_lines([pa.array([name]) for name in rows.schema.names], delimiter))
    batches = rows.to_batches(_ROWS_PER_BATCH) if isinstance(rows, pa.Table) else rows
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        # One batch per thread at a time bounds the memory.
        for batch_group in batched(batches, _THREAD_COUNT, strict=False):
            for lines in pool.map(lambda batch: _encode_csv_lines(batch.columns, delimiter), batch_group):
                file.write(lines)


def _encode_csv_lines(columns: list[pa.Array], delimiter: str) -> bytes:
    if not (columns and len(columns[0])):
        return b""
    # A row whose only cell is empty must not become a blank line, which readers skip.
    null_cell = '""' if len(columns) == 1 else ""
    cell_columns = [_format_csv_cells(column, delimiter).fill_null(null_cell) for column in columns]
    lines = pc.binary_join_element_wise(*cell_columns, delimiter)
    [text] = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")
    return text.as_buffer().to_pybytes() + b"\n"


def _format_csv_cells(column: pa.Array, delimiter: str) -> pa.Array:
    if column.null_count == len(column):
        return pa.nulls(len(column), pa.string())
    if pa.types.is_timestamp(column.type):
        time_format = "%Y-%m-%dT%H:%M:%S%Ez" if column.type.tz else "%Y-%m-%dT%H:%M:%S"
        # Drop a fractional part that is zero.
        return pc.replace_substring_regex(pc.strftime(column, time_format), r"\.0+($|[+-])", r"\1")
    if pa.types.is_floating(column.type):
        return pc.if_else(pc.is_finite(column), column, None).cast(pa.string())
    if pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type):
        return column.cast(pa.string())
    # Most text columns repeat a few values, so only the distinct ones are escaped.
    encoded_column = column.cast(pa.string()).dictionary_encode()
    values = pc.replace_substring_regex(encoded_column.dictionary, _FORMULA_PREFIX, r"'\1")
    quoted_values = pc.binary_join_element_wise('"', pc.replace_substring(values, '"', '""'), '"', "")
    should_quote = pc.match_substring_regex(values, f'[{delimiter};"\r\n]')
    return pc.if_else(should_quote, quoted_values, values).take(encoded_column.indices)
