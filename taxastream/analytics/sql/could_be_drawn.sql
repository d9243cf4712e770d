-- Whether an image lay within a draw's dates, and had arrived when the draw was made.
CREATE TEMP MACRO could_be_drawn(sampled_at, arrived_at, since, until, drawn_at) AS
    coalesce(sampled_at >= since::TIMESTAMP AND sampled_at < until::TIMESTAMP, true)
    AND coalesce(arrived_at <= drawn_at, true)
