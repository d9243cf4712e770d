-- One row per published sighting of a visit: an independent event, as far as its frames are published. An
-- event's id begins with that of its first frame, which may be withheld, so `visit_id` is a hash of it.
--
-- requires: event_sightings, events, published_sightings, exported_deployments, label_box_counts
-- requires: hash_private_id
CREATE TEMP TABLE visit_sightings AS
SELECT member.sighting_id, member.image_id, member.captured_at, member.model_version, member.label,
       member.is_human_label, events.deployment, hash_private_id(event_id, is_blurred) AS visit_id,
       published.labelled_by, published.labelled_at, published.individual_count,
       CASE WHEN member.is_human_label THEN label_box_counts.box_count
            WHEN member.sighting_id != member.image_id THEN 1 END AS box_count
FROM event_sightings member
JOIN events USING (event_id)
JOIN published_sightings published ON published.sighting_id = member.sighting_id
JOIN exported_deployments ON exported_deployments.deployment = events.deployment
LEFT JOIN label_box_counts ON label_box_counts.sighting_id = member.sighting_id
