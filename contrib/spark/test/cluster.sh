# shellcheck shell=bash
# Sourced, in a scratch directory, by the scripts that start Spark on this host.
# Needs top_builddir and SPARK_HOME.

jars=${top_builddir:?}/share/weft
export SPARK_LOCAL_IP=127.0.0.1 SPARK_SCALA_VERSION=2.13 UCX_NET_DEVICES=lo

# Executors write their logs under the Spark home, so they get one that we can write to.
mkdir -p home/conf
ln -s "${SPARK_HOME:?}"/{bin,jars,python} home/
touch home/RELEASE
printf '%s\n' 'rootLogger.level = warn' 'rootLogger.appenderRef.all.ref = all' \
    'appender.all.type = Console' 'appender.all.name = all' >home/conf/log4j2.properties
export SPARK_HOME=$PWD/home SPARK_LOCAL_DIRS=$PWD/blocks

# submit SPARK-SUBMIT-ARGUMENT...: on two executors, with every block of the other one remote.
submit() {
    local wrapper
    read -ra wrapper <<<"${TEST_WRAPPER-}"
    timeout --foreground -k 10 600 "${wrapper[@]}" home/bin/spark-submit \
        --master 'local-cluster[2,1,2048]' \
        -c spark.executor.memory=2g -c spark.driver.host=127.0.0.1 -c spark.ui.enabled=false \
        -c spark.shuffle.readHostLocalDisk=false -c spark.plugins=org.weft.spark.WeftPlugin "$@"
}

on_class_path=(-c "spark.driver.extraClassPath=$jars/weft-spark.jar"
    -c "spark.executor.extraClassPath=$jars/weft-spark.jar")
export on_class_path
