-- The rows of `hourly_sums_by_file` for all current data files, including those that were read earlier.
CREATE TEMP TABLE hourly_sums (
    deployment TEXT, model_version TEXT, hour BIGINT, image_count BIGINT, agreement_sum DOUBLE,
    agreement_count BIGINT, last_captured_at TIMESTAMPTZ, last_classified_at TIMESTAMPTZ, has_camera_images BOOL
)
