-- The number of the audit's confidence thresholds that a confidence reaches; 0 is the least confident band.
--
-- fragments: confidence_band_cases
CREATE TEMP MACRO get_confidence_band(confidence_value) AS CASE {confidence_band_cases} END
