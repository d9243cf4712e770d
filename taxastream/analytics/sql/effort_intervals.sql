-- One row per haul, and per part of an active span within one period step. `effort` is in litres or
-- trap-days.
--
-- requires: active_spans, sample_states, sites, format_period
-- parameters: period_step
CREATE TEMP TABLE effort_intervals AS
WITH span_steps AS (
    SELECT *, ('1 ' || $period_step)::INTERVAL AS step,
           unnest(range(date_trunc($period_step, starts_at), ends_at, step)) AS interval_start
    FROM active_spans),
counted_hauls AS (
    SELECT DISTINCT deployment, haul, depth_min_m, depth_max_m, period, haul_time, litres
    FROM sample_states WHERE is_water_sample AND exclusion_reason IS NULL AND is_in_range)
SELECT site, depth_m AS depth_min_m, depth_m AS depth_max_m, format_period(interval_start) AS period,
       interval_start,
       daily_effort
           * (epoch(least(ends_at, interval_start + step)) - epoch(greatest(starts_at, interval_start)))
           / 86400 AS effort
FROM span_steps
UNION ALL
SELECT site, coalesce(depth_min_m, depth_m), coalesce(depth_max_m, depth_m), period,
       date_trunc($period_step, haul_time), litres
FROM counted_hauls JOIN sites USING (deployment)
WHERE is_selected AND NOT is_excluded
