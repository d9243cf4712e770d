"""Counts a workspace's tables with Spark and with `taxastream sql`, and fails if they differ.

Run it where pyspark and delta-spark are installed, while nothing writes. It imports nothing of taxastream.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from delta import configure_spark_with_delta_pip
from pyspark.sql import SparkSession

_TABLE_NAMES = ["predictions", "images", "rejects"]
# Both engines get the same text. Distinct ids make them read the files, where count(*) may trust the log.
_QUERIES = [
    "select count(*) as row_count, count(distinct image_id) as id_count from predictions",
    "select count(*) as row_count, count(distinct image_id) as id_count from images",
    "select count(*) as row_count, count(distinct reject_id) as id_count from rejects",
    "select deployment, label, count(*) as row_count from predictions group by deployment, label",
    "select deployment, count(*) as row_count from rejects group by deployment",
]
# Maven Central only. By default Spark also asks a community repository for Delta's jars.
_IVY_SETTINGS_XML = """<ivysettings>
  <settings defaultResolver="central"/>
  <resolvers><ibiblio name="central" m2compatible="true"/></resolvers>
</ivysettings>"""


@contextmanager
def start_local_spark() -> Generator[SparkSession]:
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", SPARK_LOCAL_HOSTNAME="localhost")
    with tempfile.TemporaryDirectory(prefix="taxastream-spark-") as temporary_directory:
        ivy_settings_path = Path(temporary_directory) / "ivysettings.xml"
        ivy_settings_path.write_text(_IVY_SETTINGS_XML)
        options = {
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.driver.host": "127.0.0.1",
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.log.level": "ERROR",
            "spark.jars.ivySettings": str(ivy_settings_path),
            "spark.sql.warehouse.dir": temporary_directory,
            "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
            "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
            # The defaults, 200 and 50, suit a cluster.
            "spark.sql.shuffle.partitions": "4",
            "spark.databricks.delta.snapshotPartitions": "4",
        }
        builder = SparkSession.builder.master("local[*]").config(map=options)
        with configure_spark_with_delta_pip(builder).getOrCreate() as spark:
            yield spark


def query_with_taxastream(executable: str, workspace_path: Path, query: str) -> list[dict[str, Any]]:
    command = [executable, "sql", query, "--format", "json", "--workspace", str(workspace_path)]
    try:
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Cannot query with {executable}: {error}")


def build_row_multiset(rows: list[dict[str, Any]]) -> Counter[str]:
    return Counter(json.dumps(row, sort_keys=True, ensure_ascii=False) for row in rows)


def compare_with_spark(spark: SparkSession, query: str, expected_rows: list[dict[str, Any]]) -> bool:
    """Run `query` in Spark, print how its rows differ from `expected_rows`, and return whether they match."""
    expected_multiset = build_row_multiset(expected_rows)
    spark_multiset = build_row_multiset([row.asDict() for row in spark.sql(query).collect()])
    is_equal = expected_multiset == spark_multiset
    print(f"{'same' if is_equal else 'DIFFERENT'}: {query}")
    print(f"  {sum(row['row_count'] for row in expected_rows):,} rows in {len(expected_rows):,} groups")
    for row_json in expected_multiset - spark_multiset:
        print(f"  only taxastream: {row_json}")
    for row_json in spark_multiset - expected_multiset:
        print(f"  only Spark: {row_json}")
    return is_equal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path, help="a workspace whose tables are in its own directory")
    parser.add_argument("--taxastream", default="taxastream", metavar="PATH", help="the taxastream command")
    arguments = parser.parse_args()
    workspace_path = arguments.workspace.resolve()
    table_paths = {name: workspace_path / "tables" / name for name in _TABLE_NAMES}
    for table_path in table_paths.values():
        if not (table_path / "_delta_log").is_dir():
            sys.exit(f"There is no Delta table at {table_path}.")
    rows_by_query = {
        query: query_with_taxastream(arguments.taxastream, workspace_path, query) for query in _QUERIES
    }
    with start_local_spark() as spark:
        for name, table_path in table_paths.items():
            spark.read.format("delta").load(str(table_path)).createOrReplaceTempView(name)
        mismatch_count = sum(
            not compare_with_spark(spark, query, rows) for query, rows in rows_by_query.items()
        )
        print(f"Spark {spark.version}: {mismatch_count} of {len(_QUERIES)} queries differ.")
    sys.exit(1 if mismatch_count else 0)


if __name__ == "__main__":
    main()
