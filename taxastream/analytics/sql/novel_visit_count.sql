-- One row with the number of separate visits among the novel frames of one deployment and model version.
--
-- requires: unrestricted_predictions
-- parameters: deployment, model_version, novelty_threshold, visit_gap_min
SELECT count(*) FILTER (gap IS NULL OR gap >= to_minutes($visit_gap_min)) AS visit_count
FROM (SELECT captured_at - lag(captured_at) OVER (ORDER BY captured_at) AS gap
      FROM unrestricted_predictions
      WHERE deployment = $deployment AND model_version = $model_version AND novelty > $novelty_threshold)
