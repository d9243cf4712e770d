-- One row per site, depth layer, seen taxon and hour of the day. `share` is of the rates where there is
-- effort, so it allows for hours in which less was sampled. The selection must be by `hour-of-day`.
--
-- requires: taxon_counts
WITH hourly_amounts AS (
    SELECT *, coalesce(abundance, if(count(effort) OVER same_series = 0, coalesce(events, count), NULL))
               AS amount
    FROM taxon_counts
    WHERE kind IN ('organism', 'human') AND period NOT NULL
    WINDOW same_series AS (PARTITION BY site, depth_min_m, depth_max_m, taxon_id))
SELECT site, taxon, rank, depth_min_m, depth_max_m, period[:2]::INT AS hour, count, events, effort,
       effort_unit, abundance, unit, amount / nullif(sum(amount) OVER same_series, 0) AS share
FROM hourly_amounts
WINDOW same_series AS (PARTITION BY site, depth_min_m, depth_max_m, taxon_id)
QUALIFY sum(count) OVER same_series > 0
ORDER BY site, depth_min_m, depth_max_m, taxon, taxon_id, hour
