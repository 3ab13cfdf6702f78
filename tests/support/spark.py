"""A real Spark cluster on this machine, from what tests/system/install-spark installs."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

REPO = Path(__file__).parents[2]
TOOLS = REPO / ".tools/spark"


@contextmanager
def cluster(folder, executors=2):
    """A session whose executors are processes of their own, with one core each."""
    assert (TOOLS / "pyspark").is_dir(), "Run tests/system/install-spark first."
    # Executors work below Spark's home, which must therefore be ours alone.
    (home := folder / "home").mkdir(parents=True)
    # Without its zip of pyspark, which each Python worker would compile anew.
    for part in ("bin", "jars"):
        (home / part).symlink_to(TOOLS / "pyspark" / part)
    variables = {
        "SPARK_HOME": str(home),
        "SPARK_SCALA_VERSION": "2.13",
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_DIRS": str(folder / "local"),
        "PYSPARK_PYTHON": sys.executable,
        "PYTHONPATH": os.pathsep.join([str(REPO), str(TOOLS)]),
        # Short jobs spend much of their time in Java's optimising compiler.
        "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    }
    settings = {
        "spark.master": f"local-cluster[{executors},1,1024]",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.scheduler.minRegisteredResourcesRatio": "1",
        "spark.sql.shuffle.partitions": executors,
        "spark.sql.warehouse.dir": str(folder / "warehouse"),
        "spark.executorEnv.PYTHONPATH": variables["PYTHONPATH"],
    }
    with mock.patch.dict(os.environ, variables), mock.patch.object(sys, "path", [*sys.path, str(TOOLS)]):
        from pyspark import SparkContext
        from pyspark.sql import SparkSession

        session = SparkSession.builder.config(map=settings).getOrCreate()
        java = SparkContext._gateway.proc
        try:
            yield session
        finally:
            session.stop()
            java.stdin.close()
            java.wait(60)
