"""job.py TRANSPORT: a PySpark shuffle gives the same over Weft as over Netty."""
import os
import subprocess
import sys
import time

from pyspark import SparkContext


def executor_pid(_):
    time.sleep(0.3)
    with open(f"/proc/{os.getppid()}/stat") as daemon:
        return daemon.read().split()[3]


def carried():
    script = os.path.join(os.environ["top_srcdir"], "contrib/spark/test/carried.sh")
    return sum(int(subprocess.check_output([script, pid, sys.argv[1]])) for pid in executors)


def count_words(over_weft):
    spark.setLocalProperty("spark.weft.enabled", over_weft)
    words = spark.range(0, 100000, numSlices=4).map(lambda i: (str(i * i % 30011), i))
    return words.reduceByKey(lambda a, b: a + b, 4).collectAsMap()


with SparkContext() as spark:
    executors = set()
    while len(executors) < 2:
        executors.update(spark.range(2, numSlices=2).map(executor_pid).collect())
    expected = count_words("false")
    assert sum(expected.values()) == sum(range(100000))
    assert carried() == 0
    assert count_words("true") == expected
    assert carried() > 100000
