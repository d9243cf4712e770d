-- A latitude or longitude, rounded to the grid if `is_blurred`. Adding 0 turns a negative zero into zero.
--
-- parameters: blur_degrees
CREATE TEMP MACRO blur_coordinate(degrees, max_degrees, is_blurred) AS
    if(is_blurred AND degrees NOT NULL,
       greatest(-max_degrees, least(max_degrees, round(round(degrees / $blur_degrees) * $blur_degrees, 6))) + 0,
       degrees)
