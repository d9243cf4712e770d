-- Whether this check treats a row with that write timestamp as new.
--
-- requires: is_in_write_window
-- parameters: is_full_scan, write_window_start
CREATE TEMP MACRO is_new_write(written_at) AS
    $is_full_scan OR is_in_write_window(written_at, $write_window_start)
