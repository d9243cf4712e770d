"""Reruns the service's figures in docs/performance.md, with its own broker."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.measurements import SpeedBenchmark
from infra.local_kafka import find_free_port, run_local_kafka
from taxastream_jobs.cluster import WORKER_ENVIRONMENT

_PART_NAMES = ("backlog", "frames", "live", "table")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crops", type=Path, help="class directories of some thousands of distinct crops")
    parser.add_argument("crops_workspace", type=Path, help="holds a model for the crops")
    parser.add_argument("frames", type=Path, help="camera-trap frames, of any size")
    parser.add_argument("frames_workspace", type=Path, help="holds a model for the frames")
    parser.add_argument("--only", nargs="+", choices=_PART_NAMES, default=_PART_NAMES)
    parser.add_argument("--backlog", type=int, default=200_000, metavar="IMAGES")
    parser.add_argument("--frame-count", type=int, default=1000)
    parser.add_argument("--live-s", type=int, default=60)
    parser.add_argument("--table-rows", type=int, default=10_000_000)
    parser.add_argument("--table-images", type=int, default=15_000)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    # The baselines get the same allocator settings as the service's workers.
    os.environ.update(WORKER_ENVIRONMENT)
    with (
        tempfile.TemporaryDirectory() as scratch_directory,
        run_local_kafka(Path(scratch_directory) / "kafka", find_free_port()) as broker,
    ):
        benchmark = SpeedBenchmark(
            arguments.crops, arguments.crops_workspace, Path(scratch_directory), broker.address
        )
        for part_name in arguments.only:
            match part_name:
                case "backlog":
                    benchmark.report_crop_throughput(arguments.backlog)
                case "frames":
                    benchmark.report_frame_throughput(
                        arguments.frames, arguments.frames_workspace, arguments.frame_count
                    )
                case "live":
                    benchmark.report_live_latency(arguments.live_s)
                case "table":
                    benchmark.report_large_table_throughput(arguments.table_rows, arguments.table_images)


if __name__ == "__main__":
    main()
