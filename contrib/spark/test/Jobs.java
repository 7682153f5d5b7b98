package org.weft.test;

import static org.weft.test.Checks.*;

import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.stream.IntStream;
import org.apache.spark.HashPartitioner;
import org.apache.spark.TaskContext;
import org.apache.spark.api.java.JavaPairRDD;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;
import scala.Tuple2;

/**
 * Jobs TRANSPORT JOB...: runs each job over Netty and over Weft, and compares. Weft's own counters
 * must show that TRANSPORT carried what Spark says was fetched, or with "none", that nothing did.
 */
public final class Jobs {
    private static final int MAPS = 4, REDUCERS = 4;

    private final Cluster cluster = new Cluster();
    private final String transport;

    private Jobs(String transport) {
        this.transport = transport;
    }

    public static void main(String[] arguments) throws Exception {
        Jobs jobs = new Jobs(arguments[0]);
        try {
            for (String name : Arrays.copyOfRange(arguments, 1, arguments.length)) {
                jobs.run(name);
                System.out.println("passed " + name);
            }
        } finally {
            jobs.cluster.spark.close();
        }
    }

    private void run(String name) throws Exception {
        Map<String, Action> jobs = Map.of("repartition",
                                          ()
                                              -> compare(() -> digest(repartitioned(400))),
                                          "large",
                                          ()
                                              -> compare(() -> digest(repartitioned(6000))),
                                          "sort",
                                          ()
                                              -> compare(this::sort),
                                          "skew",
                                          ()
                                              -> compare(this::skewedJoin),
                                          "idle", this::idle, "loopback", this::loopback, "stop",
                                          () -> survive("STOP"), "kill", () -> survive("KILL"));
        jobs.get(name).run();
    }

    private void compare(Callable<Object> job) throws Exception {
        List<Long> executors = cluster.executors();
        long before = carried(executors);
        Cluster.Run<Object> netty = cluster.run(false, job);
        same(before, carried(executors));
        Cluster.Run<Object> weft = cluster.run(true, job);
        long carried = carried(executors) - before;
        System.out.println("Spark fetched " + weft.remoteBytes() + " bytes, and " + transport +
                           " carried " + carried);
        same(netty.result(), weft.result());
        same(0L, weft.fetchFailures());
        check(weft.remoteBytes() > 0, "no block was remote");
        check(transport.equals("none") ? carried == 0 : carried >= weft.remoteBytes(),
              "the counters disagree");
    }

    private long carried(List<Long> executors) throws Exception {
        long total = 0;
        for (long pid : executors)
            total += Long.parseLong(
                output(System.getenv("top_srcdir") + "/contrib/spark/test/carried.sh",
                       Long.toString(pid), transport.equals("none") ? "" : transport));
        return total;
    }

    private static String output(String... command) throws Exception {
        Process process =
            new ProcessBuilder(command).redirectError(ProcessBuilder.Redirect.INHERIT).start();
        String text = new String(process.getInputStream().readAllBytes()).strip();
        same(0, process.waitFor());
        return text;
    }

    private static void signal(String name, long pid) throws Exception {
        output("sh", "-c", "kill -" + name + " " + pid);
    }

    private JavaPairRDD<Integer, byte[]> records(int perMap) {
        return cluster.tasks(MAPS).flatMapToPair(
            map
            -> IntStream.range(0, perMap)
                   .mapToObj(i
                             -> new Tuple2<>(Integer.reverse(i * MAPS + map) % 1_000_003,
                                             randomBytes(8000 + i + map)))
                   .iterator());
    }

    private JavaPairRDD<Integer, byte[]> repartitioned(int perMap) {
        return records(perMap).partitionBy(new HashPartitioner(REDUCERS));
    }

    private static long hash(Tuple2<Integer, byte[]> record) {
        return (long)record._1() * Arrays.hashCode(record._2()) + TaskContext.getPartitionId();
    }

    private static Object digest(JavaPairRDD<Integer, byte[]> records) {
        return records.map(Jobs::hash).reduce(Long::sum);
    }

    private Object sort() {
        List<Tuple2<Integer, Integer>> sorted =
            records(300).sortByKey(true, REDUCERS).mapValues(Arrays::hashCode).collect();
        List<Integer> keys = sorted.stream().map(Tuple2::_1).toList();
        same(keys.stream().sorted().toList(), keys);
        return sorted.stream().mapToLong(record -> (long)record._1() * record._2()).sum();
    }

    /** Small limits make adaptive execution split the hot key and fetch the others in batches. */
    private Object skewedJoin() {
        SparkSession sql = SparkSession.builder().getOrCreate();
        sql.conf().set("spark.sql.autoBroadcastJoinThreshold", "-1");
        sql.conf().set("spark.sql.shuffle.partitions", "16");
        sql.conf().set("spark.sql.adaptive.advisoryPartitionSizeInBytes", "200k");
        sql.conf().set("spark.sql.adaptive.coalescePartitions.minPartitionSize", "100k");
        sql.conf().set("spark.sql.adaptive.skewJoin.skewedPartitionThresholdInBytes", "200k");
        Dataset<Row> facts =
            sql.range(0, 100_000, 1, MAPS).selectExpr("if(id % 4 = 0, id, 1) k", "xxhash64(id) v");
        Dataset<Row> names = sql.range(0, 100_000, 1, MAPS).selectExpr("id k", "hash(id) w");
        Dataset<Row> total =
            facts.join(names, "k").selectExpr("count(*)", "bit_xor(xxhash64(k, v, w))");
        List<Row> rows = total.collectAsList();
        String plan = total.queryExecution().executedPlan().toString();
        check(plan.contains("skew=true") && plan.contains("coalesced and skewed"), plan);
        same(100_000L, rows.get(0).getLong(0));
        return rows;
    }

    private void idle() throws Exception {
        String ticks =
            "cat /proc/" + cluster.executors().get(0) +
            "/task/*/stat | awk '/weft/ { n++; sum += $14 + $15 } END { print sum; exit !n }'";
        long before = Long.parseLong(output("sh", "-c", ticks));
        Thread.sleep(2000);
        long used = Long.parseLong(output("sh", "-c", ticks)) - before;
        check(used < 5, "Weft's threads used " + used + " ticks while idle");
    }

    /** Spark is bound to loopback, so Weft must be too. */
    private void loopback() throws Exception {
        String owner = "pid=" + cluster.executors().get(0) + ",";
        List<String> sockets =
            output("ss", "-Hltunp").lines().filter(line -> line.contains(owner)).toList();
        check(sockets.size() >= 3, sockets);
        sockets.forEach(line -> check(line.split(" +")[4].matches(".*(127.0.0.1|::1\\]).*"), line));
    }

    /** The first reducer signals the other executor once it has begun to read. */
    private void survive(String signal) throws Exception {
        List<Long> executors = cluster.executors();
        Object expected = cluster.run(false, () -> digest(repartitioned(2000))).result();
        cluster.onFetchFailure = () -> executors.forEach(Jobs::resume);
        Cluster.Run<Object> run = cluster.run(
            true, () -> digest(repartitioned(2000).mapPartitionsToPair(records -> {
                TaskContext task = TaskContext.get();
                if (records.hasNext() &&
                    task.partitionId() + task.stageAttemptNumber() + task.attemptNumber() == 0)
                    signal(signal, executors.get(
                                       executors.get(0) == ProcessHandle.current().pid() ? 1 : 0));
                return records;
            })));
        same(expected, run.result());
        check(run.fetchFailures() > 0, "no fetch failed");
    }

    private static void resume(long pid) {
        try {
            if (ProcessHandle.of(pid).isPresent())
                signal("CONT", pid);
        } catch (Exception e) {
            throw new IllegalStateException(e);
        }
    }
}
