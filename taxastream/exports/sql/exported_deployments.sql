-- One row per exported deployment, with the columns of `sites`, the `deployment_key` that its ids derive from,
-- and the name and position under which it is published.
--
-- requires: deployment_details, blurred_deployments, sites, sample_states
-- requires: hash_parts, hash_with_salt, blur_coordinate
CREATE TEMP TABLE exported_deployments AS
WITH package_uncertainties AS (
    SELECT deployment, max(coordinate_uncertainty_m) AS package_uncertainty_m
    FROM sample_states WHERE NOT is_water_sample GROUP BY ALL),
flagged AS (SELECT *, deployment IN (FROM blurred_deployments) AS is_blurred FROM deployment_details),
keyed AS (
    SELECT deployment, utc_offset, offset_s, is_offset_known, is_blurred,
           -- A deployment is often named after its location, and a guess could be checked against its hash.
           if(is_blurred, left(hash_with_salt(stable_key), 8), stable_key) AS deployment_key,
           greatest(declared_uncertainty_m, package_uncertainty_m) AS site_uncertainty_m
    FROM flagged LEFT JOIN package_uncertainties USING (deployment))
SELECT *,
       if(is_blurred, 'deployment-' || deployment_key, deployment) AS public_name,
       if(is_blurred, NULL, location) AS public_location,
       'location-' || hash_parts([if(is_blurred, min(deployment_key) OVER same_location, location)])[:12]
           AS location_id,
       blur_coordinate(latitude, 90, is_blurred) AS public_latitude,
       blur_coordinate(longitude, 180, is_blurred) AS public_longitude
FROM keyed JOIN sites USING (deployment)
WINDOW same_location AS (PARTITION BY location)
