-- One row per row of a relation of cell summaries with a `taxon_id`. docs/ecology.md defines the columns.
--
-- requires: taxon_tallies, taxon_summaries, corrections, learned_taxa
CREATE TEMP MACRO count_taxa(relation_name) AS TABLE
SELECT site, period, taxon, rank, kind,
       coalesce(image_count, if(can_show_absence, 0, NULL)) AS count,
       CASE WHEN is_camera AND period NOT NULL AND has_events
            THEN coalesce(event_count, if(count NOT NULL, 0, NULL)) END AS events,
       depth_min_m, depth_max_m, effort, effort_unit,
       CASE WHEN count IS NULL THEN NULL
            WHEN is_camera THEN if(has_events, 100 * coalesce(rate_event_count, 0) / effort, NULL)
            WHEN has_factor THEN coalesce(weighted_total, 0) / effort END AS abundance,
       unit, correction, audited,
       if(has_estimate, coalesce(exact_count, count_estimate), NULL) AS corrected_count,
       if(has_estimate, coalesce(exact_count, count_low), NULL) AS count_low,
       if(has_estimate, coalesce(exact_count, count_high), NULL) AS count_high,
       if(has_estimate, coalesce(exact_total, total_estimate), NULL) / litres AS corrected_abundance,
       if(has_estimate, coalesce(exact_total, total_low), NULL) / litres AS abundance_low,
       if(has_estimate, coalesce(exact_total, total_high), NULL) / litres AS abundance_high,
       coalesce(validated_count, if(is_sampled, 0, NULL)) AS validated,
       round(agreement_sum / agreement_count, 9) AS mean_agreement,
       learned, model_versions, mixed_models, cell_id, taxon_id, path, is_camera
FROM (SELECT *,
             coalesce(is_learned_by_all, true) AND NOT has_out_of_domain AND NOT has_backlog AS learned,
             kind NOT IN ('non-living', 'unclassified') AS has_events,
             is_sampled AND is_complete AND (learned OR unlabelled_count = 0 OR kind = 'unclassified')
                 AS can_show_absence,
             coalesce(has_all_factors, has_any_factor) AS has_factor,
             if(has_factor AND NOT is_camera, effort, NULL) AS litres,
             -- An incomplete cell has no estimate of zero.
             is_complete OR image_count NOT NULL AS has_estimate,
             if(correction = 'validated', coalesce(image_count, 0), NULL) AS exact_count,
             if(correction = 'validated', coalesce(weighted_total, 0), NULL) AS exact_total
      FROM query_table(relation_name)
      LEFT JOIN taxon_tallies USING (cell_id, taxon_id)
      JOIN taxon_summaries USING (taxon_id)
      LEFT JOIN corrections USING (cell_id, taxon_id)
      LEFT JOIN learned_taxa USING (model_versions, taxon_id))
