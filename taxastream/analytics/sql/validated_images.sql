-- One row per row of `labelled_images`, with its part in the audit. `pooled_probability` is null unless it is
-- in the random sample. `exposure` is the share of the cell's answers whose draw was made before it was
-- labelled.
--
-- Each draw alone stands for all the images that it could take, so the draws that could take an image share
-- it in proportion to their answers.
--
-- requires: labels, labelled_images, drawn_images, cell_draws, could_be_drawn
CREATE TEMP VIEW validated_images AS
WITH validation_times AS (
    -- A withdrawn label does not count if the image was labelled again later.
    SELECT image_id,
           coalesce(min(stored_at) FILTER (stored_at > withdrawn_at), min(stored_at)) AS validated_at
    FROM (SELECT image_id, label, stored_at,
                 max(stored_at) FILTER (label IS NULL) OVER (PARTITION BY image_id) AS withdrawn_at
          FROM labels)
    WHERE label NOT NULL
    GROUP BY image_id)
SELECT image.cell_id, image_id, weight, confidence_band, model_confidence, prediction_key, true_taxa,
       coalesce(sum(answer_count) FILTER (drawn_at <= validated_at) / sum(answer_count), 0) AS exposure,
       sampling_probability * sum(answer_count) / sum(answer_count) FILTER (cell_draws.draw = sample_draw)
           AS pooled_probability
FROM (SELECT labelled_images.*, validated_at, sampling_probability,
             if(drawn_at <= validated_at, draw, NULL) AS sample_draw
      FROM labelled_images JOIN validation_times USING (image_id)
      LEFT JOIN drawn_images USING (image_id)) image
LEFT JOIN cell_draws
    ON cell_draws.cell_id = image.cell_id
    AND (cell_draws.draw = sample_draw
         OR (list_contains(deployment_names, deployment)
             AND could_be_drawn(sampled_at, arrived_at, since, until, drawn_at)))
GROUP BY image.cell_id, image_id, weight, confidence_band, model_confidence, prediction_key, true_taxa,
         sampling_probability
