-- One row per exposure that has copies under several blurred deployments.
--
-- requires: timed_frames
CREATE TEMP TABLE shared_base_ids AS
SELECT get_base_id(image_id) AS base_id FROM timed_frames WHERE is_blurred GROUP BY ALL HAVING count(*) > 1
