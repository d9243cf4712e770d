-- One row per cell and taxon with a positive estimate: the further audit answers that reach a precision.
CREATE TEMP TABLE audit_forecasts (cell_id BIGINT, taxon_id INT, required_answer_count BIGINT)
