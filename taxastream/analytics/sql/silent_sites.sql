-- One row per deployment of `silent_deployments`. Its effort yields zeros, which are false if it is mistimed:
-- it has images, but none within two days of its dates.
--
-- requires: deployments, predictions
-- parameters: silent_deployments
-- build if: silent_deployments
-- empty columns: deployment TEXT, image_count BIGINT, is_mistimed BOOL
CREATE TEMP TABLE silent_sites AS
SELECT name AS deployment, count(model_version) AS image_count,
       image_count > 0 AND count(*) FILTER (
           captured_at BETWEEN start::TIMESTAMPTZ - INTERVAL 2 DAY
                           AND coalesce("end"::TIMESTAMPTZ + INTERVAL 2 DAY, now())) = 0 AS is_mistimed
FROM deployments
LEFT JOIN (FROM predictions WHERE deployment IN $silent_deployments) prediction
    ON prediction.deployment = name
WHERE name IN $silent_deployments
GROUP BY name
