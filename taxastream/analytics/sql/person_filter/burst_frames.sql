-- One row per other image in the burst of a requested frame.
--
-- requires: select_images, select_nearby_frames, requested_images
-- parameters: burst_time_range
-- build if: burst_time_range
-- empty columns: image_id TEXT, exposure_id TEXT, captured_at TIMESTAMPTZ, station TEXT, needs_check BOOL
CREATE TEMP TABLE burst_frames AS
WITH candidates AS (
    FROM select_images(start_time := $burst_time_range[1], end_time := $burst_time_range[2])
    ANTI JOIN requested_images USING (image_id)),
requested_frames AS (FROM requested_images WHERE needs_check)
FROM select_nearby_frames(candidates, requested_frames)
