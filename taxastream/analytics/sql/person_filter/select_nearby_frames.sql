-- The rows of one relation of images that lie within a burst gap of a row of another, at the same station.
-- Equal time buckets make it a hash join, which neither sorts nor pairs all the frames of a station.
--
-- parameters: burst_gap_s
CREATE TEMP MACRO select_nearby_frames(frame_relation, anchor_relation) AS TABLE
FROM query_table(frame_relation) frame
SEMI JOIN (SELECT station, captured_at AS anchor_time,
                  floor(epoch(captured_at) / $burst_gap_s) + unnest([-1, 0, 1]) AS bucket
           FROM query_table(anchor_relation)) anchor
    ON frame.station = anchor.station
    AND floor(epoch(captured_at) / $burst_gap_s) = anchor.bucket
    AND captured_at BETWEEN anchor_time - to_seconds($burst_gap_s) AND anchor_time + to_seconds($burst_gap_s)
