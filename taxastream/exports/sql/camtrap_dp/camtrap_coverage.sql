-- One row: the package's published extent in space and time.
--
-- requires: package_deployments
SELECT min(public_longitude) AS west, min(public_latitude) AS south,
       max(public_longitude) AS east, max(public_latitude) AS north,
       min(starts_at)::DATE::TEXT AS first_day, max(ends_at)::DATE::TEXT AS last_day,
       bool_or(is_blurred) AS is_blurred
FROM package_deployments
