-- One row per scanned deployment that is declared or has images or samples, with the kinds that it has.
--
-- requires: raw_tallies, samples, deployment_calendars, is_scanned_deployment
-- parameters: camera_instrument, plankton_camera_instruments
SELECT deployment,
       bool_or(is_camera_image) IS TRUE AS has_camera_images,
       bool_or(is_plankton_camera_image) IS TRUE AS has_plankton_camera_images,
       bool_or(is_water_sample) IS TRUE AS has_water_samples
FROM (SELECT deployment, instrument = $camera_instrument AS is_camera_image,
             instrument IN $plankton_camera_instruments AS is_plankton_camera_image
      FROM raw_tallies
      UNION ALL BY NAME
      SELECT deployment, instrument IS DISTINCT FROM $camera_instrument AS is_water_sample FROM samples
      UNION ALL BY NAME
      SELECT deployment FROM deployment_calendars)
WHERE is_scanned_deployment(deployment)
GROUP BY ALL
