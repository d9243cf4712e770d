-- One row per exported deployment, with what is declared of it. No rename changes its `stable_key`.
CREATE TEMP TABLE deployment_details (
    deployment TEXT, stable_key TEXT, utc_offset TEXT, offset_s INT, is_offset_known BOOL,
    declared_uncertainty_m DOUBLE
)
