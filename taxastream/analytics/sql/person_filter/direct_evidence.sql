-- One row per finding about an exposure, with the id of the clearance that would override it. Copies of one
-- exposure under several deployments share their evidence.
--
-- requires: reported_labels, label_findings, scoped_images, former_exposures
-- requires: predictions, past_predictions, screenings
-- parameters: has_frames, min_strong_probability, min_strong_box_score
-- fragments: is_related_exposure
CREATE TEMP TABLE direct_evidence AS
WITH frame_exposures AS (
    SELECT exposure_id FROM scoped_images WHERE needs_check UNION ALL SELECT former_id FROM former_exposures),
label_evidence AS (
    SELECT image_id, evidence_key,
           if(findings.finding = 'person' AND NOT is_strong, 'possible_person', findings.finding) AS finding
    FROM reported_labels reports
    JOIN (FROM label_findings WHERE finding NOT NULL) findings
        ON reports.label = findings.label AND reports.model_version IS NOT DISTINCT FROM findings.model_version
    WHERE (is_strong OR findings.finding = 'person')
        AND (applies_to_plankton OR ($has_frames AND get_base_id(image_id) IN (FROM frame_exposures)))),
box_evidence AS (
    SELECT image_id, concat('box/', boxes_id), unnest(other_boxes).kind
    FROM (SELECT image_id, boxes_id, other_boxes FROM predictions
          UNION ALL SELECT image_id, boxes_id, other_boxes FROM past_predictions)
    WHERE {is_related_exposure}),
screening_evidence AS (
    SELECT image_id, screening_id,
           if(result = 'person' AND score < if(origin = 'detector', $min_strong_box_score, $min_strong_probability),
              'possible_person', result)
    FROM screenings
    WHERE result IN ('person', 'vehicle', 'restricted') AND {is_related_exposure})
SELECT DISTINCT get_base_id(image_id) AS exposure_id, finding,
       concat(exposure_id, '-cleared-', left(md5(evidence_key), 16)) AS clearance_id
FROM (FROM label_evidence UNION ALL FROM box_evidence UNION ALL FROM screening_evidence)
