"""The parts of the review services that need no table."""

from datetime import datetime

import pytest

from taxastream.analytics.abundance_chart import build_period_selection
from taxastream.errors import UserError
from taxastream.review.cards import ImageCard
from taxastream.review.event_queue import EventCard, EventFrame
from taxastream.review.image_cache import PAGE_SIZE, split_ids_into_scans
from taxastream.review.judgements import Judgement


def build_frame_labelled_by(*authors):
    judgement = Judgement(tuple({"labelled_by": author} for author in authors))
    return EventFrame("image", "version", 0.9, [], judgement)


def test_event_lists_each_author_once():
    frames = [
        build_frame_labelled_by("Ann"),
        build_frame_labelled_by("Ben", "Ann"),
        build_frame_labelled_by(),
    ]
    cover = ImageCard({}, [], Judgement())

    event = EventCard(cover, "fox", is_human_label=False, duration_s=2, frames=frames)

    assert event.authors == ["Ann", "Ben"]


@pytest.mark.parametrize(("id_count", "expected_sizes"), [(PAGE_SIZE, [12, 12]), (PAGE_SIZE + 1, [25])])
def test_one_page_is_read_in_short_id_lists_and_more_in_one_range(id_count, expected_sizes):
    image_ids = [f"{number:02}" for number in range(id_count)]

    scans = split_ids_into_scans(image_ids[::-1])

    assert [len(scan_ids) for scan_ids in scans] == expected_sizes
    assert [image_id for scan_ids in scans for image_id in scan_ids] == image_ids


def test_period_name_selects_exactly_that_period():
    selection = build_period_selection("lake", "month", "2024-02")

    assert (selection.since, selection.until) == (datetime(2024, 2, 1), datetime(2024, 3, 1))
    with pytest.raises(UserError, match="not the name of a period"):
        build_period_selection("lake", "day", "2024-02")
