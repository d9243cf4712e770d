-- One row per prediction that can affect the selection. Both conditions let DuckDB skip whole files.
-- Outside its model's domain, a prediction's label is replaced. A prediction that was stored with no model gets
-- an empty `model_version` and a placeholder for a missing label, since relations join on both.
--
-- requires: predictions, is_scanned_deployment
-- parameters: scanned_time_range, unidentified_label, has_backlog, unclassified_label
-- fragments: domain_mismatch_predicate
CREATE TEMP VIEW scanned_predictions AS
SELECT * REPLACE (CASE WHEN is_out_of_domain THEN $unidentified_label
                       WHEN $has_backlog AND label IS NULL THEN $unclassified_label
                       ELSE label END AS label,
                  if($has_backlog AND model_version IS NULL, '', model_version) AS model_version,
                  if(is_out_of_domain, NULL, top_labels) AS top_labels,
                  if(is_out_of_domain, NULL, top_probabilities) AS top_probabilities)
FROM (SELECT *,
             -- A frame without a novelty was labelled by a detector, which has its own domain.
             novelty NOT NULL AND ({domain_mismatch_predicate}) AS is_out_of_domain
      FROM predictions
      WHERE is_scanned_deployment(deployment)
          AND ($scanned_time_range IS NULL
               OR captured_at BETWEEN ($scanned_time_range::TIMESTAMPTZ[])[1]
                                  AND ($scanned_time_range::TIMESTAMPTZ[])[2]))
