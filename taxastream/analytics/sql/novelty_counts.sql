-- One row per scanned deployment and model version, with its scored and novel images.
--
-- requires: unrestricted_predictions, is_scanned_deployment, count_novel_images
WITH novelties AS (
    SELECT deployment, model_version, novelty FROM unrestricted_predictions
    WHERE is_scanned_deployment(deployment))
FROM count_novel_images(novelties)
