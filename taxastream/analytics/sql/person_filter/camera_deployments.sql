-- One row per deployment that the caller knows to be a camera trap.
CREATE TEMP TABLE camera_deployments (deployment TEXT)
