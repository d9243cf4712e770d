-- One row per deployment whose location is hidden, whatever dates are selected.
CREATE TEMP TABLE blurred_deployments (deployment TEXT)
