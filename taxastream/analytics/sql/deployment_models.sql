-- One row per deployment and model version that classified its images. A deployment without images has the
-- versions of its model that other deployments used, or else that model's first listed version.
CREATE TEMP TABLE deployment_models (deployment TEXT, model_version TEXT)
