-- One row per deployment and local day with images, if any deployment is live. No sum spans two local days.
--
-- requires: prediction_sums, add_local_time
-- build if: has_live_deployments
-- empty columns: deployment TEXT, first_capture TIMESTAMP, last_capture TIMESTAMP
CREATE TEMP TABLE daily_captures AS
WITH timed_sums AS (FROM prediction_sums WHERE interval_index NOT NULL AND captured_at NOT NULL)
SELECT deployment, min(local_time) AS first_capture,
       max(local_time + (last_captured_at - captured_at)) AS last_capture
FROM add_local_time(timed_sums)
GROUP BY deployment, local_time::DATE
