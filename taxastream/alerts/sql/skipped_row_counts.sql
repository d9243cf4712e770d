-- One row per table that has rows: how many lie outside this check's window, and outside the next one's.
--
-- requires: write_times, is_in_write_window
-- parameters: write_window_start, next_window_start
SELECT table_name,
       count(*) FILTER (NOT is_in_write_window(written_at, $write_window_start)) AS skipped_count,
       count(*) FILTER (NOT is_in_write_window(written_at, $next_window_start)) AS next_skipped_count
FROM write_times
GROUP BY table_name
