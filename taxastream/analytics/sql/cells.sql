-- One row per site, depth layer and period that has effort or images, or that lies between two with effort.
-- `cell_id` follows that order. `effort` is null where it is unknown, or where a camera is incomplete.
--
-- requires: effort_intervals, tallies, sites, format_period
-- parameters: period_type, period_step
CREATE TEMP TABLE cells AS
WITH all_steps AS (
    SELECT site, depth_min_m, depth_max_m,
           unnest(generate_series(min(interval_start), max(interval_start), ('1 ' || $period_step)::INTERVAL))
               AS interval_start
    FROM effort_intervals GROUP BY site, depth_min_m, depth_max_m),
cell_parts AS (
    SELECT site, depth_min_m, depth_max_m, period, effort, true AS is_sampled FROM effort_intervals
    UNION ALL BY NAME
    SELECT DISTINCT site, depth_min_m, depth_max_m, period, true AS is_sampled,
           is_camera AND is_incomplete AS has_unread_files
    FROM tallies
    UNION ALL BY NAME
    SELECT site, depth_min_m, depth_max_m, format_period(interval_start) AS period, false AS is_sampled
    FROM all_steps WHERE $period_type NOT IN ('all', 'sample'))
SELECT row_number() OVER (ORDER BY site, depth_min_m, depth_max_m, period) AS cell_id, *
FROM (SELECT site, depth_min_m, depth_max_m, period,
             -- A fixed order makes the floating-point sum reproducible.
             if(bool_or(has_unread_files), NULL, sum(effort ORDER BY effort)) AS effort,
             bool_or(is_sampled) AS is_sampled
      FROM cell_parts GROUP BY ALL)
JOIN (SELECT site, bool_or(is_camera) AS is_camera FROM sites GROUP BY ALL) USING (site)
