#!/bin/bash
# benchmark.sh BUILD-DIRECTORY fetch[:BLOCK-KIB]|bytes|sql [PAIRS [SPARK-SUBMIT-OPTION...]]
# Compares Netty and Weft in the same two executors on this host. UCX_TLS chooses the transport, and
# SPARK_HOME is the Spark that the build was configured with. BLOCK-KIB is below 90000.
set -eu

[[ ${2-} =~ ^(fetch(:[1-9][0-9]{0,3}|:[1-8][0-9]{4})?|bytes|sql)$ ]] || { sed -n '2,4s/^# //p' "$0" && exit 2; }
here=$(dirname "$(realpath "$0")")
top_builddir=$(realpath "$1")
make -s -C "$top_builddir" contrib/spark/spark-tests.jar >/dev/null

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
# shellcheck source=contrib/spark/test/cluster.sh
. "$here/test/cluster.sh"

compress=false
[[ $2 != sql ]] || compress=true
echo "| Case | Netty | Weft | Gain: median (range) |"
submit "${on_class_path[@]}" -c spark.serializer=org.apache.spark.serializer.KryoSerializer \
    -c spark.shuffle.compress=$compress -c spark.locality.wait=0 \
    -c spark.sql.classic.shuffleDependency.fileCleanup.enabled=true "${@:4}" \
    --class org.weft.test.Benchmark "$top_builddir/contrib/spark/spark-tests.jar" "$2" "${3:-5}"
