package org.weft.test;

import static org.weft.test.Checks.*;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import java.util.function.LongFunction;
import java.util.function.ToDoubleFunction;
import java.util.stream.IntStream;
import org.apache.spark.HashPartitioner;
import org.apache.spark.ShuffleDependency;
import org.apache.spark.SparkEnv;
import org.apache.spark.api.java.JavaPairRDD;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.network.shuffle.BlockFetchingListener;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.functions;
import org.apache.spark.storage.BlockManagerId;
import scala.Tuple2;
import scala.jdk.javaapi.CollectionConverters;

/** Benchmark CASE PAIRS: alternates Netty and Weft in the same executors. See benchmark.sh. */
public final class Benchmark {
    private record Pair<T>(Cluster.Run<T> netty, Cluster.Run<T> weft) {}

    private static final int MAPS = 16, REDUCERS = 32, VALUE = 16 << 10;
    /** The JIT compiler takes a fifth of the tasks' CPU time until thousands of them have run. */
    private static final int WARM_UP_SECONDS = 20, WARM_UP_PAIRS = 2;
    private static final long BYTES = 1_500_000_000;
    /** Spark's reader keeps 48 MiB in flight, in five requests. */
    private static final int IN_FLIGHT = 48 << 20, REQUEST = IN_FLIGHT / 5;

    private final Cluster cluster = new Cluster();
    private final int pairs;

    private Benchmark(int pairs) {
        this.pairs = pairs;
    }

    public static void main(String[] arguments) throws Exception {
        Benchmark benchmark = new Benchmark(Integer.parseInt(arguments[1]));
        try {
            benchmark.cluster.executors();
            if (arguments[0].equals("fetch"))
                benchmark.fetch();
            else if (arguments[0].startsWith("fetch:"))
                benchmark.fetch(Long.parseLong(arguments[0].substring("fetch:".length())));
            else
                benchmark.job(arguments[0],
                              arguments[0].equals("sql") ? benchmark::sql : benchmark::bytes);
        } finally {
            benchmark.cluster.spark.close();
        }
    }

    private <T> List<Pair<T>> alternate(Callable<T> warmUp, Callable<T> job) throws Exception {
        long end = System.nanoTime() + TimeUnit.SECONDS.toNanos(WARM_UP_SECONDS);
        for (int i = 0; System.nanoTime() < end; i++)
            cluster.run(i % 2 == 0, warmUp);
        List<Pair<T>> results = new ArrayList<>();
        for (int i = 0; i < WARM_UP_PAIRS + pairs; i++) {
            boolean weftFirst = i % 2 == 0;
            Cluster.Run<T> first = cluster.run(weftFirst, job), second =
                                                                    cluster.run(!weftFirst, job);
            results.add(weftFirst ? new Pair<>(second, first) : new Pair<>(first, second));
        }
        return results.subList(WARM_UP_PAIRS, results.size());
    }

    private static <T> double median(List<T> items, ToDoubleFunction<T> value) {
        double[] sorted = items.stream().mapToDouble(value).sorted().toArray();
        return (sorted[(sorted.length - 1) / 2] + sorted[sorted.length / 2]) / 2;
    }

    private static <T> void report(String what, List<Pair<T>> results,
                                   ToDoubleFunction<Cluster.Run<T>> cost) {
        ToDoubleFunction<Pair<T>> gain =
            pair -> cost.applyAsDouble(pair.netty) / cost.applyAsDouble(pair.weft);
        var range = results.stream().mapToDouble(gain).summaryStatistics();
        System.out.printf("| %s | %.3f | %.3f | %.2fx (%.2f to %.2f) |%n", what,
                          median(results, pair -> cost.applyAsDouble(pair.netty)),
                          median(results, pair -> cost.applyAsDouble(pair.weft)),
                          median(results, gain), range.getMin(), range.getMax());
    }

    private void job(String name, LongFunction<Object> job) throws Exception {
        List<Pair<Object>> results = alternate(() -> job.apply(BYTES / 32), () -> job.apply(BYTES));
        results.forEach(pair -> same(pair.netty.result(), pair.weft.result()));
        report(name + ", seconds in reduce tasks", results, Cluster.Run::reduceSeconds);
        report(name + ", seconds for the job", results, Cluster.Run::seconds);
    }

    private JavaPairRDD<Integer, byte[]> shuffle(long bytes, int reducers) {
        int length = (int)Math.min(VALUE, bytes / MAPS / reducers);
        return cluster.tasks(MAPS)
            .flatMapToPair(map -> {
                byte[] value = randomBytes(length);
                return IntStream.range(0, (int)(bytes / length / MAPS))
                    .mapToObj(i -> new Tuple2<>(i, value))
                    .iterator();
            })
            .partitionBy(new HashPartitioner(reducers));
    }

    private Object bytes(long size) {
        JavaPairRDD<Integer, byte[]> shuffled = shuffle(size, REDUCERS);
        long total = shuffled.map(record -> (long)record._2().length).reduce(Long::sum);
        // Weft frees deleted files a moment late, so with Netty too the next job pays for that.
        shuffled.rdd().cleanShuffleDependencies(false);
        return total;
    }

    private Object sql(long size) {
        SparkSession session = SparkSession.builder().getOrCreate();
        String[] columns = IntStream.range(0, 12)
                               .mapToObj(i -> "xxhash64(id, " + i + ") c" + i)
                               .toArray(String[] ::new);
        Dataset<Row> rows = session.range(0, size / 108, 1, MAPS)
                                .selectExpr(columns)
                                .repartition(REDUCERS, functions.col("c0"));
        return rows
            .selectExpr(Arrays.stream(rows.columns())
                            .map(c -> "bit_xor(" + c + ")")
                            .toArray(String[] ::new))
            .collectAsList();
    }

    private void fetch() throws Exception {
        fetch("3 MB", BYTES, REDUCERS);
        fetch(64);
    }

    private void fetch(long blockKib) throws Exception {
        long perReducer = (blockKib << 10) * MAPS;
        int reducers = (int)Math.min(200, BYTES / perReducer);
        fetch(blockKib + " KiB", perReducer * reducers, reducers);
    }

    private void fetch(String blockSize, long bytes, int reducers) throws Exception {
        JavaPairRDD<Integer, byte[]> shuffled = shuffle(bytes, reducers);
        int id = ((ShuffleDependency<?, ?, ?>)shuffled.rdd().dependencies().head()).shuffleId();
        shuffled.count();
        Callable<Double> job =
            () -> cluster.tasks(1).map(task -> timeFetches(id, reducers)).first();
        report("fetching " + blockSize + " blocks, seconds per GB", alternate(job, job),
               Cluster.Run::result);
    }

    /** One task asks for all of the other executor's blocks, again and again, and reads none. */
    private static double timeFetches(int shuffle, int reducers) throws InterruptedException {
        SparkEnv env = SparkEnv.get();
        var remote =
            CollectionConverters
                .asJava(env.mapOutputTracker()
                            .getMapSizesByExecutorId(shuffle, 0, Integer.MAX_VALUE, 0, reducers)
                            .toSeq())
                .stream()
                .filter(holder -> !holder._1().equals(env.blockManager().blockManagerId()))
                .findFirst()
                .orElseThrow();
        BlockManagerId holder = remote._1();
        var blocks = CollectionConverters.asJava(remote._2());
        String[] names = blocks.stream().map(block -> block._1().name()).toArray(String[] ::new);
        long blockSize = (Long)blocks.get(0)._2();
        int perRequest = (int)Math.max(1, REQUEST / blockSize);
        int inFlight = (int)Math.max(1, IN_FLIGHT / blockSize);
        Tally tally = new Tally(inFlight);
        long start = System.nanoTime();
        while (tally.bytes < BYTES && !tally.failed)
            for (int i = 0; i < names.length; i += perRequest) {
                String[] request =
                    Arrays.copyOfRange(names, i, Math.min(i + perRequest, names.length));
                tally.room.acquire(request.length);
                env.blockManager().blockStoreClient().fetchBlocks(
                    holder.host(), holder.port(), holder.executorId(), request, tally, null);
            }
        tally.room.acquire(inFlight);
        check(!tally.failed, "a fetch failed");
        return (double)(System.nanoTime() - start) / tally.bytes;
    }

    private static final class Tally implements BlockFetchingListener {
        final Semaphore room;
        volatile long bytes;
        volatile boolean failed;

        Tally(int blocks) {
            room = new Semaphore(blocks);
        }

        @Override
        public synchronized void onBlockFetchSuccess(String block, ManagedBuffer data) {
            bytes += data.size();
            room.release();
        }

        @Override
        public void onBlockFetchFailure(String block, Throwable cause) {
            failed = true;
            room.release();
        }
    }
}
