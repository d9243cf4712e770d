-- One row per water sample that counts and lies in the selected dates.
--
-- requires: sample_states
CREATE TEMP VIEW counted_water_samples AS
FROM sample_states WHERE is_water_sample AND exclusion_reason IS NULL AND is_in_range
