-- One row per row of `audit_strata`, with its share of a new draw.
CREATE TEMP TABLE audit_allocation (
    deployment TEXT,
    period TEXT,
    depth_min_m DOUBLE,
    depth_max_m DOUBLE,
    model_label TEXT,
    confidence_band INT,
    image_count BIGINT,
    cell_index BIGINT,
    inclusion_probability DOUBLE,
    sample_size BIGINT
)
