-- One row per audited cell and taxon, with the estimate and 95% interval of its count and its weighted total.
-- The totals are null where no validated image has known effort.
CREATE TEMP TABLE corrections (
    cell_id BIGINT,
    taxon_id INT,
    count_estimate DOUBLE,
    count_low DOUBLE,
    count_high DOUBLE,
    total_estimate DOUBLE,
    total_low DOUBLE,
    total_high DOUBLE
)
