-- The name of the period that contains a local time. It is null by sample, where no time decides it.
--
-- parameters: period_type, period_step, period_format
CREATE TEMP MACRO format_period(local_timestamp) AS
    CASE WHEN $period_type = 'all' THEN 'all'
         WHEN $period_type = 'sample' THEN NULL::TEXT
         ELSE strftime(date_trunc($period_step, local_timestamp), $period_format::TEXT) END
