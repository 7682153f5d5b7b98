package org.weft.test;

import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.TimeoutException;
import java.util.concurrent.atomic.AtomicLong;
import java.util.stream.IntStream;
import org.apache.spark.FetchFailed;
import org.apache.spark.api.java.JavaRDD;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.executor.TaskMetrics;
import org.apache.spark.scheduler.SparkListener;
import org.apache.spark.scheduler.SparkListenerTaskEnd;

/** An application with two executors, and what its tasks report. */
final class Cluster extends SparkListener {
    record Run<T>(T result, double seconds, double reduceSeconds, long remoteBytes,
                  long fetchFailures) {}

    final JavaSparkContext spark = new JavaSparkContext();
    volatile Runnable onFetchFailure = () -> {};

    private final AtomicLong reduceMilliseconds = new AtomicLong();
    private final AtomicLong remoteBytes = new AtomicLong();
    private final AtomicLong fetchFailures = new AtomicLong();

    Cluster() {
        spark.sc().addSparkListener(this);
    }

    @Override
    public void onTaskEnd(SparkListenerTaskEnd end) {
        TaskMetrics metrics = end.taskMetrics();
        if (end.reason() instanceof FetchFailed) {
            fetchFailures.incrementAndGet();
            onFetchFailure.run();
        }
        if (metrics != null && metrics.shuffleReadMetrics().totalBytesRead() > 0) {
            reduceMilliseconds.addAndGet(metrics.executorRunTime());
            remoteBytes.addAndGet(metrics.shuffleReadMetrics().remoteBytesRead());
        }
    }

    JavaRDD<Integer> tasks(int count) {
        return spark.parallelize(IntStream.range(0, count).boxed().toList(), count);
    }

    /** Waits until two executors take tasks, and gives their process ids. */
    List<Long> executors() {
        List<Long> found = List.of();
        while (found.size() < 2)
            found = tasks(2)
                        .map(i -> {
                            Thread.sleep(300);
                            return ProcessHandle.current().pid();
                        })
                        .collect()
                        .stream()
                        .distinct()
                        .toList();
        return found;
    }

    <T> Run<T> run(boolean overWeft, Callable<T> job) throws Exception {
        spark.setLocalProperty("spark.weft.enabled", Boolean.toString(overWeft));
        takeReports(null, 0);
        long start = System.nanoTime();
        T result = job.call();
        return takeReports(result, (System.nanoTime() - start) / 1e9);
    }

    private <T> Run<T> takeReports(T result, double seconds) throws TimeoutException {
        spark.sc().listenerBus().waitUntilEmpty(60_000);
        return new Run<>(result, seconds, reduceMilliseconds.getAndSet(0) / 1e3,
                         remoteBytes.getAndSet(0), fetchFailures.getAndSet(0));
    }
}
