-- One row per scanned deployment, with the columns of `declared_sites` and `is_incomplete`. An incomplete or
-- mistimed deployment has no `daily_effort`.
--
-- requires: checked_sites, silent_sites
CREATE TEMP TABLE sites AS
SELECT checked_sites.* REPLACE (if(is_mistimed, NULL, daily_effort) AS daily_effort)
FROM checked_sites LEFT JOIN silent_sites USING (deployment)
ORDER BY deployment
