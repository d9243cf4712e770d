-- One row per row of the tables that a check follows, with the time at which it was written.
--
-- requires: predictions, samples, labels, rejects
CREATE TEMP VIEW write_times AS
SELECT 'predictions' AS table_name, stored_at AS written_at FROM predictions
UNION ALL SELECT 'samples', stored_at FROM samples
UNION ALL SELECT 'labels', stored_at FROM labels
UNION ALL SELECT 'rejects', rejected_at FROM rejects
