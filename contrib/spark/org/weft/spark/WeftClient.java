package org.weft.spark;

import com.codahale.metrics.MetricSet;
import java.io.IOException;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import org.apache.spark.TaskContext;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.network.shuffle.BlockFetchingListener;
import org.apache.spark.network.shuffle.BlockPushingListener;
import org.apache.spark.network.shuffle.BlockStoreClient;
import org.apache.spark.network.shuffle.DownloadFileManager;
import org.apache.spark.network.shuffle.MergeFinalizerListener;
import org.apache.spark.network.shuffle.MergedBlocksMetaListener;
import org.apache.spark.network.shuffle.checksum.Cause;

/** Stands where Spark's shuffle client stood. It takes the fetches, and passes on all else. */
final class WeftClient extends BlockStoreClient {
    /** A job's local property. With "false", that job fetches over Netty. */
    static final String ENABLED = "spark.weft.enabled";

    private final BlockStoreClient netty;
    private final BlockFetcher fetcher;

    WeftClient(BlockStoreClient netty, BlockFetcher fetcher) {
        this.netty = netty;
        this.fetcher = fetcher;
    }

    static boolean meansOff(String setting) {
        return setting != null && setting.strip().equalsIgnoreCase("false");
    }

    @Override
    public void fetchBlocks(String host, int port, String executor, String[] blocks,
                            BlockFetchingListener listener, DownloadFileManager files) {
        TaskContext task = TaskContext.get();
        if (task != null && meansOff(task.getLocalProperty(ENABLED)))
            netty.fetchBlocks(host, port, executor, blocks, listener, files);
        else
            fetcher.start(new Fetch(host, port, executor, List.of(blocks), listener, files, 0));
    }

    @Override
    public Cause diagnoseCorruption(String host, int port, String executor, int shuffle, long map,
                                    int reduce, long checksum, String algorithm) {
        return netty.diagnoseCorruption(host, port, executor, shuffle, map, reduce, checksum,
                                        algorithm);
    }

    @Override
    public MetricSet shuffleMetrics() {
        return netty.shuffleMetrics();
    }

    @Override
    public void setAppAttemptId(String id) {
        netty.setAppAttemptId(id);
    }

    @Override
    public String getAppAttemptId() {
        return netty.getAppAttemptId();
    }

    @Override
    public void getHostLocalDirs(String host, int port, String[] executors,
                                 CompletableFuture<Map<String, String[]>> result) {
        netty.getHostLocalDirs(host, port, executors, result);
    }

    @Override
    public void pushBlocks(String host, int port, String[] blocks, ManagedBuffer[] buffers,
                           BlockPushingListener listener) {
        netty.pushBlocks(host, port, blocks, buffers, listener);
    }

    @Override
    public void finalizeShuffleMerge(String host, int port, int shuffle, int merge,
                                     MergeFinalizerListener listener) {
        netty.finalizeShuffleMerge(host, port, shuffle, merge, listener);
    }

    @Override
    public void getMergedBlockMeta(String host, int port, int shuffle, int merge, int reduce,
                                   MergedBlocksMetaListener listener) {
        netty.getMergedBlockMeta(host, port, shuffle, merge, reduce, listener);
    }

    @Override
    public boolean removeShuffleMerge(String host, int port, int shuffle, int merge) {
        return netty.removeShuffleMerge(host, port, shuffle, merge);
    }

    @Override
    public void close() throws IOException {
        netty.close();
    }
}
