-- One row per group of predictions that belong to a sample, summed without reading their capture times.
--
-- requires: scanned_predictions, sum_predictions
-- build if: has_measured_samples
-- empty columns: deployment TEXT, sample_id TEXT, model_version TEXT, label TEXT, instrument TEXT
-- empty columns: is_out_of_domain BOOL, interval_index BIGINT, overridden_image_id TEXT, confidence_band INT
-- empty columns: image_count BIGINT, agreement_sum DOUBLE, agreement_count BIGINT, has_copies BOOL
-- empty columns: boxes_id TEXT, confidence DOUBLE, captured_at TIMESTAMPTZ, last_captured_at TIMESTAMPTZ
-- empty columns: min_confidence DOUBLE, arrived_at TIMESTAMPTZ
CREATE TEMP TABLE sample_sums AS
WITH sampled_predictions AS (FROM scanned_predictions WHERE sample_id NOT NULL)
FROM sum_predictions(sampled_predictions, false)
