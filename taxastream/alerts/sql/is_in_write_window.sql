-- Whether a write timestamp lies after `window_start`, which may be null, and is not too far in the future.
--
-- parameters: write_window_end
CREATE TEMP MACRO is_in_write_window(written_at, window_start) AS
    written_at <= $write_window_end AND (window_start IS NULL OR written_at > window_start::TIMESTAMPTZ)
