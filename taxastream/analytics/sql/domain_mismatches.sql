-- One row per scanned deployment and model version whose model labels count as unidentified.
CREATE TEMP TABLE domain_mismatches (
    deployment TEXT,
    model_version TEXT,
    image_count BIGINT,
    novel_share DOUBLE
)
