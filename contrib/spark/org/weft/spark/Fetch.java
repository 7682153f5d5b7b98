package org.weft.spark;

import java.util.List;
import org.apache.spark.network.shuffle.BlockFetchingListener;
import org.apache.spark.network.shuffle.DownloadFileManager;

/**
 * One attempt at some blocks of one executor.
 *
 * @param files where to put them, or null for memory
 * @param retries how many attempts came before
 */
record Fetch(String host, int port, String executor, List<String> blocks,
             BlockFetchingListener listener, DownloadFileManager files, int retries) {
    Fetch again(List<String> missing) {
        return new Fetch(host, port, executor, missing, listener, files, retries + 1);
    }

    void fail(List<String> missing, Throwable cause) {
        missing.forEach(block -> listener.onBlockFetchFailure(block, cause));
    }
}
