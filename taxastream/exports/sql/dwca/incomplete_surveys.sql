-- One row per survey that cannot show an absence.
--
-- requires: survey_tallies, haul_samples, surveys, exported_deployments
CREATE TEMP TABLE incomplete_surveys AS
SELECT survey_id FROM survey_tallies WHERE is_out_of_domain OR model_version = ''
UNION
SELECT survey_id FROM haul_samples WHERE is_partial
UNION
SELECT survey_id FROM surveys JOIN exported_deployments USING (deployment)
WHERE is_incomplete AND survey_type != 'sample'
