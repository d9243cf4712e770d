-- The rows of a relation's scanned deployments, with `local_time`, `is_on_duty` and `is_in_range` computed
-- from `captured_at`. A row is on duty if it is within the declared dates and active hours, and in no outage.
--
-- requires: deployment_calendars, is_scanned_deployment, is_in_date_range
-- parameters: has_utc_offsets, has_active_hours, epoch_offset_us
-- fragments: operating_span_predicate
CREATE TEMP MACRO add_local_time(relation_name) AS TABLE
SELECT * EXCLUDE (timeline_start_s, utc_offset_us, active_start_s, active_duration_s, local_s, timeline_s),
       ({operating_span_predicate})
           AND (NOT $has_active_hours
               OR coalesce((local_s - active_start_s) % 86400 < active_duration_s, true))
           AS is_on_duty,
       is_in_date_range(local_time) AS is_in_range
FROM (SELECT *,
             make_timestamp(epoch_us(captured_at) + if($has_utc_offsets, coalesce(utc_offset_us, 0), 0))
                 AS local_time,
             (epoch_us(local_time) + $epoch_offset_us) // 1000000 AS local_s,
             timeline_start_s + local_s AS timeline_s
      FROM query_table(relation_name) LEFT JOIN deployment_calendars USING (deployment)
      WHERE is_scanned_deployment(deployment))
