-- One row with a UTC range, widened to cover each sample that overlaps it.
--
-- requires: samples
-- parameters: range_start, range_end
SELECT least($range_start, min(started_at)) AS range_start, greatest($range_end, max(ended_at)) AS range_end
FROM samples
WHERE started_at < $range_end AND coalesce(ended_at, started_at) >= $range_start
