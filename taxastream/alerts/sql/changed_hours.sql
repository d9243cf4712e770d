-- One row per deployment and hour of capture whose figures may have changed, with its first and last time.
-- `is_new_capture` separates new images and samples from other changes.
--
-- requires: changed_predictions, samples, rejects, is_new_write
-- parameters: min_capture_time, max_capture_time, camera_instrument
WITH changes AS (
    SELECT deployment, is_new_capture, captured_at FROM changed_predictions
    UNION ALL
    SELECT deployment, true, started_at FROM samples
    WHERE is_new_write(stored_at) AND instrument IS DISTINCT FROM $camera_instrument
    UNION ALL
    -- A reject may be the last of its sample's images, which completes the sample.
    SELECT deployment, false, started_at
    FROM (FROM rejects WHERE is_new_write(rejected_at)) JOIN samples USING (deployment, sample_id))
SELECT deployment, is_new_capture, min(captured_at) AS first_time, max(captured_at) AS last_time
FROM changes
WHERE captured_at BETWEEN $min_capture_time AND $max_capture_time
GROUP BY deployment, is_new_capture, epoch_us(captured_at) // 3600000000
