-- One row per input of `partial_sample_rejects` that is still unclassified.
--
-- requires: partial_sample_rejects, unrestricted_predictions, find_open_rejects
-- parameters: rejected_sample_ids
-- build if: rejected_sample_ids
-- empty columns: deployment TEXT, sample_id TEXT
CREATE TEMP TABLE open_sample_rejects AS
WITH sample_predictions AS (FROM unrestricted_predictions WHERE sample_id IN $rejected_sample_ids)
SELECT deployment, sample_id FROM find_open_rejects(partial_sample_rejects, sample_predictions)
