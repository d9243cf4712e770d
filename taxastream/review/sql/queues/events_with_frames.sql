-- One row for each of the `max_count` newest events in the session's selection, with its frames in capture order.
-- Events that start at the same time are never split by the limit, since that time is the paging cursor.
-- A frame's `other_labels` are those of the other events that it belongs to.
--
-- requires: events, event_sightings
-- parameters: model_versions, max_count
WITH event_frames AS (
    SELECT event_id, image_id, model_version, min(captured_at) AS captured_at, max(confidence) AS confidence,
           bool_and(is_human_label) AS is_human_label, min(label) AS label
    FROM event_sightings
    WHERE model_version IN $model_versions::TEXT[]
    GROUP BY ALL
), frames AS (
    SELECT *, list(label) OVER (PARTITION BY image_id) AS image_labels FROM event_frames
)
SELECT events.local_time,
       mode(frames.label) AS label,
       bool_and(frames.is_human_label) AS is_human_label,
       epoch(max(frames.captured_at)) - epoch(min(frames.captured_at)) AS duration_s,
       list({
           'image_id': frames.image_id,
           'model_version': frames.model_version,
           'confidence': frames.confidence,
           'other_labels': list_filter(frames.image_labels, lambda image_label: image_label != frames.label)
       } ORDER BY frames.captured_at, frames.image_id) AS frame_rows
FROM events JOIN frames USING (event_id)
GROUP BY event_id, events.local_time
QUALIFY rank() OVER (ORDER BY events.local_time DESC) <= $max_count
ORDER BY events.local_time DESC, label
