-- One row per group of a relation's predictions that all count alike. This is the one pass over every image,
-- so each column that the analysis does not need is a constant, and is not read.
--
-- If `is_timed`, a group also lies within one interval of `interval_index`. An overridden image is a group by
-- itself, so that finding it takes no second pass.
--
-- requires: get_confidence_band
-- parameters: has_audits, has_live_deployments, has_overridden_images
-- fragments: interval_index, overridden_image_id
CREATE TEMP MACRO sum_predictions(relation_name, is_timed) AS TABLE
SELECT deployment, sample_id, model_version, label, instrument, is_out_of_domain,
       if(is_timed, {interval_index}, NULL) AS interval_index,
       {overridden_image_id} AS overridden_image_id,
       if($has_audits, get_confidence_band(prediction.confidence), 0) AS confidence_band,
       count(*) AS image_count,
       sum(agreement) AS agreement_sum,
       count(agreement) AS agreement_count,
       bool_or(is_copy) AS has_copies,
       if($has_overridden_images, any_value(boxes_id), NULL) AS boxes_id,
       if($has_overridden_images, any_value(prediction.confidence), NULL) AS confidence,
       if(is_timed OR $has_overridden_images, min(prediction.captured_at), NULL) AS captured_at,
       if($has_live_deployments, max(prediction.captured_at), NULL) AS last_captured_at,
       if($has_audits, min(prediction.confidence), NULL) AS min_confidence,
       if($has_audits, max(arrived_at), NULL) AS arrived_at
FROM query_table(relation_name) prediction
GROUP BY ALL
