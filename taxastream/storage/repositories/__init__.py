"""One repository class per table, and read functions that never create a table."""
