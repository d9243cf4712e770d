-- One row per sample of a scanned deployment. `exclusion_reason` says why it does not count, and `weight` is
-- the number of the haul's objects that one of its images stands for. A haul's fractions hold different
-- organisms, so the haul counts only if each fraction does.
--
-- requires: localized_samples, received_counts, open_sample_rejects, rejects, format_period, is_in_date_range
-- parameters: camera_instrument, max_rejected_share, period_type
CREATE TEMP TABLE sample_states AS
WITH reject_counts AS (
    SELECT deployment, sample_id, count(*) AS reject_count
    FROM (SELECT deployment, sample_id FROM open_sample_rejects
          UNION ALL
          SELECT deployment, sample_id FROM rejects ANTI JOIN received_counts USING (deployment, sample_id))
    GROUP BY ALL),
sample_checks AS (
    SELECT localized_samples.* EXCLUDE (is_in_range),
           coalesce(received_count, 0) AS received_count,
           instrument IS DISTINCT FROM $camera_instrument AS is_water_sample,
           CASE WHEN excluded NOT NULL THEN 'excluded: ' || excluded
                WHEN flag NOT NULL THEN flag
                WHEN implausible_reason NOT NULL THEN implausible_reason
                WHEN redescribed AND is_water_sample AND received_count > expected_images
                    THEN 'two samples have this id'
                WHEN is_water_sample AND NOT is_on_duty THEN 'outside the declared time'
                WHEN coalesce(received_count, 0) + coalesce(reject_count, 0) < expected_images
                    THEN 'images to come'
                WHEN coalesce(received_count, 0) < (1 - $max_rejected_share) * expected_images
                    THEN 'too many rejects'
           END AS sample_problem
    FROM localized_samples
    LEFT JOIN received_counts USING (deployment, sample_id)
    LEFT JOIN reject_counts USING (deployment, sample_id)),
fraction_checks AS (
    SELECT *, bool_or(sample_problem IS NULL) OVER same_fraction AS is_fraction_usable,
           -- Rejected images stood for some of the water too.
           sum(imaged_share * coalesce(least(1, received_count / nullif(expected_images, 0)), 1))
               FILTER (sample_problem IS NULL) OVER same_fraction AS fraction_imaged_share
    FROM sample_checks
    WINDOW same_fraction AS (PARTITION BY deployment, haul, depth_min_m, depth_max_m, fraction)),
haul_checks AS (
    SELECT *, min(local_time) OVER same_haul AS haul_time,
           coalesce(sample_problem,
                    if(bool_and(is_fraction_usable) OVER same_haul, NULL, 'its haul lacks a fraction'))
               AS exclusion_reason,
           bool_or(is_subset AND sample_problem IS NULL) OVER same_haul AS is_partial,
           CASE WHEN bool_and(imaged_share NOT NULL OR sample_problem NOT NULL) OVER same_haul
                THEN max(volume_ml) OVER same_haul / 1000 END AS litres
    FROM fraction_checks
    WINDOW same_haul AS (PARTITION BY deployment, haul, depth_min_m, depth_max_m))
SELECT * EXCLUDE (sample_problem, is_fraction_usable, fraction_imaged_share),
       if($period_type = 'sample', haul, format_period(haul_time)) AS period,
       is_in_date_range(haul_time) AS is_in_range,
       CASE WHEN litres NOT NULL THEN 1 / fraction_imaged_share END AS weight,
       litres NOT NULL OR list_contains(edited, 'started_at') OR $period_type = 'sample' AS uses_sample_time
FROM haul_checks
