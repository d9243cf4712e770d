-- The rows of a relation of sightings or tallies, with what their site and sample say of them. An image takes
-- its depth layer and weight from its sample, and the period in which that sample's effort lies.
--
-- requires: sites, sample_states, format_period
-- parameters: period_type
CREATE TEMP MACRO add_site_columns(relation_name) AS TABLE
SELECT image.*, site, sites.location, is_camera, water.haul, water.haul_time,
       sites.is_incomplete OR water.is_partial IS TRUE AS is_incomplete,
       CASE WHEN water.uses_sample_time THEN water.period
            WHEN $period_type = 'sample' THEN image.sample_id
            ELSE format_period(image.local_time) END AS period,
       coalesce(water.depth_min_m, sites.depth_m) AS depth_min_m,
       coalesce(water.depth_max_m, sites.depth_m) AS depth_max_m,
       if(water.is_position_unknown, NULL, coalesce(water.latitude, sites.latitude)) AS latitude,
       if(water.is_position_unknown, NULL, coalesce(water.longitude, sites.longitude)) AS longitude,
       coalesce(sites.pixel_um, water.pixel_um) AS pixel_um,
       NOT is_excluded AND if(water.is_water_sample, water.exclusion_reason IS NULL, image.is_on_duty)
           AS is_counted,
       is_selected AND if(water.uses_sample_time, water.is_in_range, image.is_in_range) AS is_in_selection,
       CASE WHEN water.is_water_sample THEN water.weight
            WHEN daily_effort NOT NULL AND image.local_time NOT NULL THEN 1 END AS weight
FROM query_table(relation_name) image
JOIN sites USING (deployment)
LEFT JOIN sample_states water
    ON water.deployment = image.deployment AND water.sample_id = image.sample_id AND water.is_water_sample
