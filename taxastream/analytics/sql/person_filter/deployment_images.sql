-- One row per image of the deployments that the caller asks about, and of the others at their locations. It is
-- a view, since that may be every image of the workspace.
--
-- requires: select_images
-- parameters: scanned_deployment_names
-- build if: is_deployment_scan
-- empty columns: image_id TEXT, exposure_id TEXT, captured_at TIMESTAMPTZ, station TEXT, needs_check BOOL
CREATE TEMP VIEW deployment_images AS FROM select_images(deployment_names := $scanned_deployment_names::TEXT[])
