-- One row per selected deployment that has effort, but no scanned image with a time at which it was on duty.
--
-- requires: checked_sites, raw_tallies
SELECT deployment
FROM checked_sites
WHERE daily_effort NOT NULL AND is_selected AND NOT is_excluded
    AND deployment NOT IN (SELECT deployment FROM raw_tallies WHERE is_on_duty AND local_time NOT NULL)
