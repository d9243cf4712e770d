-- One row per scanned image, or per human label or detection where it has those, before the rules of samples
-- and sites apply. It has every column of `predictions`.
--
-- requires: scanned_predictions, add_local_time, apply_label_overrides
CREATE TEMP VIEW raw_sightings AS
WITH localized_predictions AS (FROM add_local_time(scanned_predictions))
FROM apply_label_overrides(localized_predictions)
