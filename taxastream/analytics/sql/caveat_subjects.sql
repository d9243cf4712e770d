-- One row per caveat and subject, which is usually a deployment. `quantity` is null where it has no number.
-- caveats.py has the text for each key.
--
-- requires: sites, sample_states, unread_inputs, unfiltered_tallies, tallies, silent_sites, live_sites
-- requires: deployments, label_taxa, shared_images, domain_mismatches, solar_offsets
-- parameters: site_grouping, unclassified_label
WITH selected_sites AS (FROM sites WHERE is_selected),
selected_samples AS (FROM sample_states SEMI JOIN selected_sites USING (deployment)),
included_sites AS (FROM selected_sites WHERE NOT is_excluded),
-- `name` orders the subjects, and `detail` follows it in the text.
findings (caveat_key, name, detail, quantity) AS (
    SELECT 'out_of_domain', deployment, printf(' (model %s, %.0f%% novel)', model_version, 100 * novel_share),
           NULL::BIGINT
    FROM domain_mismatches SEMI JOIN included_sites USING (deployment)
    UNION ALL
    SELECT 'unclassified', deployment, '', image_count FROM tallies WHERE label = $unclassified_label
    UNION ALL
    SELECT 'excluded_samples', deployment, '', 1
    FROM selected_samples WHERE exclusion_reason NOT NULL AND is_water_sample AND is_in_range
    UNION ALL
    SELECT 'missing_frames', deployment, '', expected_images - received_count
    FROM selected_samples WHERE exclusion_reason NOT NULL AND excluded IS NULL AND NOT is_water_sample
    UNION ALL
    SELECT 'unread_clips', deployment, '', clip_count
    FROM unread_inputs SEMI JOIN included_sites USING (deployment) WHERE clip_count > 0
    UNION ALL
    SELECT 'rejected_files', deployment, '', frame_count
    FROM unread_inputs SEMI JOIN included_sites USING (deployment) WHERE frame_count > 0
    UNION ALL
    SELECT 'subset_samples', deployment, '', 1
    FROM selected_samples WHERE is_partial AND exclusion_reason IS NULL AND is_in_range
    UNION ALL
    SELECT 'analysis_times', deployment, '', 1
    FROM selected_samples WHERE is_analysis_time AND exclusion_reason IS NULL AND is_in_range
    UNION ALL
    SELECT 'off_duty_images', deployment, '', prediction_count
    FROM unfiltered_tallies WHERE NOT is_on_duty AND haul IS NULL AND is_in_selection
    UNION ALL
    SELECT 'unweighted_images', deployment, '', prediction_count
    FROM tallies
    WHERE weight IS NULL AND NOT is_incomplete
        AND site IN (SELECT site FROM sites WHERE daily_effort NOT NULL
                     UNION
                     SELECT site FROM tallies WHERE weight NOT NULL)
    UNION ALL
    SELECT 'no_images', deployment, '', NULL
    FROM silent_sites JOIN sites USING (deployment)
    WHERE image_count = 0 AND (is_camera OR deployment NOT IN (SELECT deployment FROM live_sites))
    UNION ALL
    SELECT 'silent_plankton_cameras', deployment, '', NULL
    FROM live_sites JOIN selected_sites USING (deployment)
    WHERE (has_gap OR silent_days >= 1) AND NOT is_camera
    UNION ALL
    SELECT 'silent_camera_traps', deployment, '', floor(silent_days)::BIGINT
    FROM live_sites JOIN selected_sites USING (deployment) WHERE silent_days >= 7 AND is_camera
    UNION ALL
    SELECT 'mistimed_deployments', deployment, '', image_count FROM silent_sites WHERE is_mistimed
    UNION ALL
    SELECT 'no_end_date', deployment, '', NULL
    FROM selected_sites JOIN deployments ON name = deployment
    WHERE start NOT NULL AND "end" IS NULL AND NOT live AND is_camera
    UNION ALL
    SELECT 'no_measure_factor', get_current_name(label), '', NULL
    FROM tallies JOIN label_taxa USING (model_version, label)
    WHERE measure_factor IS NULL AND kind = 'organism'
    UNION ALL
    SELECT 'shared_images', deployment, ' and ' || also_in, images FROM shared_images
    UNION ALL
    SELECT 'pooled_stations', station, ' = ' || string_agg(deployment, ' + ' ORDER BY deployment), NULL
    FROM sites WHERE station NOT NULL AND $site_grouping = 'deployment' GROUP BY station
    UNION ALL
    SELECT 'solar_offsets', deployment, ' at ' || utc_offset, NULL
    FROM solar_offsets SEMI JOIN included_sites USING (deployment))
SELECT caveat_key, name || detail AS subject, sum(quantity)::BIGINT AS quantity
FROM findings
GROUP BY caveat_key, name, detail
ORDER BY name, detail
