-- One row: the latest write timestamp in this check's window, or null.
--
-- requires: write_times, is_in_write_window
-- parameters: write_window_start
SELECT max(written_at) FROM write_times WHERE is_in_write_window(written_at, $write_window_start)
