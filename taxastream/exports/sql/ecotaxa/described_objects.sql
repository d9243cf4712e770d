-- One row per published image, with what its sample and deployment say of it. `sample_number` identifies its
-- EcoTaxa sample: a haul's layer, or else a day. `status` says why its file may not be exported, if so.
--
-- requires: published_sightings, exported_deployments, nonpublic_images, sample_states, effort_intervals
-- requires: blur_coordinate, hash_parts
-- parameters: camera_instrument, plankton_camera_instruments
CREATE TEMP VIEW described_objects AS
WITH daily_volumes AS (
    SELECT deployment AS flow_deployment, period AS flow_day, sum(effort) AS flow_litres
    FROM effort_intervals JOIN exported_deployments ON effort_intervals.site = deployment
    WHERE NOT is_camera
    GROUP BY ALL)
SELECT image_id, deployment, image.haul, image.period, image.depth_min_m, image.depth_max_m, image.weight,
       get_current_name(label) AS label, is_validated, labelled_by, labelled_at,
       get_current_name(model_label) AS model_label, model_confidence, model_version, diameter_px,
       image.pixel_um,
       if(image.haul IS NULL AND image.weight NOT NULL AND flow_day NOT NULL, flow_litres, water.litres) AS litres,
       coalesce(water.is_partial, false) AS is_partial,
       -- An image's id ends with a hash of its deployment's name.
       if(is_blurred, get_base_id(image_id), image_id) AS anonymous_id,
       CASE WHEN is_blurred AND image.is_camera THEN 'blurred'
            WHEN NOT is_file_allowed THEN status END AS status,
       coalesce(water.is_analysis_time, false) AS is_analysis_time,
       coalesce(list_contains(water.edited, 'started_at') OR captured_at IS NULL, false) AS has_sample_time,
       CASE WHEN water.is_analysis_time THEN NULL
            WHEN has_sample_time THEN water.started_at
            ELSE captured_at END AS collected_at,
       is_offset_known OR if(has_sample_time, water.clock_has_zone, image.clock_has_zone) AS is_time_utc,
       if(water.is_position_unknown, NULL, blur_coordinate(image.latitude, 90, is_blurred)) AS latitude,
       if(water.is_position_unknown, NULL, blur_coordinate(image.longitude, 180, is_blurred)) AS longitude,
       dense_rank() OVER (ORDER BY deployment, coalesce(image.haul, image.period), image.haul IS NULL,
                                   image.depth_min_m, image.depth_max_m) AS sample_number,
       CASE WHEN image.sample_id = image.haul OR image.haul IS NULL THEN NULL
            WHEN is_blurred THEN hash_parts([deployment_key, image.sample_id])[:8]
            WHEN starts_with(image.sample_id, image.haul || '/') THEN image.sample_id[len(image.haul) + 2:]
            ELSE image.sample_id END AS acquisition_name,
       -- A UVP's objects have their own depths, and readers take no volume from a table that names a UVP.
       if(water.instrument LIKE 'uvp%' AND image.weight IS NULL, image.depth_m, NULL) AS object_depth_m,
       CASE WHEN water.instrument LIKE 'uvp%' AND image.weight NOT NULL THEN NULL
            ELSE nullif(coalesce(water.instrument, image.instrument), $camera_instrument) END AS instrument,
       -- A path is no id, and an id may name the station.
       CASE WHEN is_blurred THEN NULL
            WHEN list_contains($plankton_camera_instruments, image.instrument) THEN parse_filename(image.source)
            WHEN regexp_full_match(image.source, '[^-=+@\s/\\][^/\\]{0,254}') THEN image.source
       END AS instrument_object_id
FROM published_sightings image
JOIN exported_deployments USING (deployment)
LEFT JOIN nonpublic_images USING (image_id)
LEFT JOIN (FROM sample_states WHERE is_water_sample) water USING (deployment, sample_id)
LEFT JOIN daily_volumes ON flow_deployment = deployment AND flow_day = image.period
WHERE is_first_of_image
