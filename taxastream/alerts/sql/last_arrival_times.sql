-- One row per deployment with a prediction, usable or not.
--
-- requires: predictions
SELECT deployment, max(coalesce(arrived_at, stored_at)) AS last_arrival_time FROM predictions GROUP BY ALL
