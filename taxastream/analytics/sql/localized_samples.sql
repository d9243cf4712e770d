-- One row per checked sample of a scanned deployment, with the local time of its start.
--
-- requires: checked_samples, add_local_time
CREATE TEMP TABLE localized_samples AS
WITH timed_samples AS (SELECT *, started_at AS captured_at FROM checked_samples)
SELECT * EXCLUDE (captured_at) FROM add_local_time(timed_samples)
