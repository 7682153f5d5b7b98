package org.weft.spark;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.file.Path;
import java.util.function.Supplier;
import org.apache.spark.network.buffer.FileSegmentManagedBuffer;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.shuffle.IndexShuffleBlockResolver;
import org.apache.spark.shuffle.ShuffleBlockResolver;
import org.apache.spark.storage.BlockId;
import org.apache.spark.storage.ShuffleBlockBatchId;
import org.apache.spark.storage.ShuffleBlockId;
import org.weft.spark.BlockServer.Segment;
import org.weft.ucp.OpenFile;
import scala.Option;

/** Says where a block lies. Spark's resolver knows only this application's shuffles. */
final class ShuffleIndex implements BlockServer.Resolver {
    private static final ThreadLocal<ByteBuffer> ENTRY =
        ThreadLocal.withInitial(() -> ByteBuffer.allocateDirect(Long.BYTES));

    private final Supplier<ShuffleBlockResolver> resolver;
    private final FileCache files;

    /** Spark makes its resolver only after the plugins have started. */
    ShuffleIndex(Supplier<ShuffleBlockResolver> resolver, FileCache files) {
        this.resolver = resolver;
        this.files = files;
    }

    @Override
    public Segment find(String name) throws IOException {
        BlockId id = BlockId.apply(name);
        if (id instanceof ShuffleBlockId one)
            return find(id, one.shuffleId(), one.mapId(), one.reduceId(), one.reduceId() + 1);
        if (id instanceof ShuffleBlockBatchId batch)
            return find(id, batch.shuffleId(), batch.mapId(), batch.startReduceId(),
                        batch.endReduceId());
        throw new IOException(name + " is not a shuffle block");
    }

    /** Spark opens the index anew for each block, which costs as much as reading 64 KiB. */
    private Segment find(BlockId id, int shuffle, long map, int firstReducer, int endReducer)
        throws IOException {
        if (resolver.get().getClass() != IndexShuffleBlockResolver.class)
            return askResolver(id);
        IndexShuffleBlockResolver stock = (IndexShuffleBlockResolver)resolver.get();
        Path indexFile = stock.getIndexFile(shuffle, map, Option.empty()).toPath();
        try (OpenFile index = files.open(indexFile)) {
            long start = startOf(firstReducer, index), end = startOf(endReducer, index);
            if (start < 0 || end < start)
                throw new IOException(indexFile + " puts " + id + " from " + start + " to " + end);
            return new Segment(stock.getDataFile(shuffle, map).toPath(), start, end - start);
        }
    }

    private static long startOf(int reducer, OpenFile index) throws IOException {
        ByteBuffer entry = ENTRY.get();
        index.read((long)reducer * Long.BYTES, entry);
        return entry.getLong(0);
    }

    private Segment askResolver(BlockId id) throws IOException {
        ManagedBuffer data = resolver.get().getBlockData(id, Option.empty());
        if (data instanceof FileSegmentManagedBuffer segment)
            return new Segment(segment.getFile().toPath(), segment.getOffset(),
                               segment.getLength());
        data.release();
        throw new IOException(id + " is not in a local file");
    }
}
