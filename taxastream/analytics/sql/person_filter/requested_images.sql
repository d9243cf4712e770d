-- One row per stored image among `requested_ids`. The id range lets the scan skip files. Both tables are filtered
-- before `select_images` joins and deduplicates them, which would otherwise hold every row in that range.
--
-- requires: select_images, requested_ids, predictions, past_predictions
-- parameters: min_requested_id, max_requested_id
-- build if: min_requested_id
-- empty columns: image_id TEXT, exposure_id TEXT, captured_at TIMESTAMPTZ, station TEXT, needs_check BOOL
CREATE TEMP TABLE requested_images AS
WITH requested_predictions AS NOT MATERIALIZED (
    FROM predictions
    WHERE image_id BETWEEN $min_requested_id AND $max_requested_id AND image_id IN (FROM requested_ids)),
requested_past_predictions AS (
    FROM past_predictions
    WHERE image_id BETWEEN $min_requested_id AND $max_requested_id AND image_id IN (FROM requested_ids))
FROM select_images(current_relation := requested_predictions, past_relation := requested_past_predictions)
