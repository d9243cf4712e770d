-- Whether a local time lies in the selected range. A null time does only if the range has no bound.
--
-- parameters: since, until
CREATE TEMP MACRO is_in_date_range(local_timestamp) AS
    coalesce(($since IS NULL OR local_timestamp >= $since::TIMESTAMP)
             AND ($until IS NULL OR local_timestamp < $until::TIMESTAMP), false)
