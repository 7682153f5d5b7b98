package org.weft.spark;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import org.weft.ucp.Memory;

/**
 * Room for blocks in flight. Fresh pages cost more than the transfer into them, so this hands out
 * the lowest free part of one region, and gives the pages back only after a quiet spell.
 */
final class BufferPool {
    /** A piece of the pool. Close it once. */
    record Lease(ByteBuffer buffer, Runnable giveBack) implements AutoCloseable {
        @Override
        public void close() {
            giveBack.run();
        }
    }

    private static final int ALIGNMENT = 64;
    private static final int QUIET_SECONDS = 30;

    private final Memory memory;
    private final ByteBuffer region;
    /** From offset to length. */
    private final TreeMap<Integer, Integer> gaps = new TreeMap<>();
    private long leases;
    private long bytesInUse;
    private boolean watching;

    BufferPool(int capacity) throws IOException {
        memory = Memory.allocate(capacity);
        region = memory.buffer();
        gaps.put(0, capacity);
    }

    /**
     * Never waits for room: a task may hold blocks until it gets others. Spark limits what each
     * task asks for, and whatever does not fit has a mapping of its own.
     */
    synchronized Lease lease(int length) throws IOException {
        long size = ((long)length / ALIGNMENT + 1) * ALIGNMENT;
        for (Map.Entry<Integer, Integer> gap : gaps.entrySet()) {
            int offset = gap.getKey();
            int room = gap.getValue();
            if (room < size)
                continue;
            gaps.remove(offset);
            if (room > size)
                gaps.put(offset + (int)size, room - (int)size);
            leases++;
            bytesInUse += size;
            return new Lease(region.slice(offset, length), () -> free(offset, (int)size));
        }
        Memory own = Memory.allocate(Math.max(length, 1));
        bytesInUse += size;
        return new Lease(own.buffer().slice(0, length), () -> {
            own.close();
            uncount(size);
        });
    }

    synchronized long bytesInUse() {
        return bytesInUse;
    }

    private synchronized void free(int offset, int size) {
        Map.Entry<Integer, Integer> before = gaps.lowerEntry(offset);
        Integer after = gaps.remove(offset + size);
        int start = before != null && before.getKey() + before.getValue() == offset
                        ? before.getKey()
                        : offset;
        gaps.put(start, offset + size + (after == null ? 0 : after) - start);
        uncount(size);
    }

    private synchronized void uncount(long size) {
        bytesInUse -= size;
        if (bytesInUse > 0 || watching)
            return;
        watching = true;
        long seen = leases;
        CompletableFuture.delayedExecutor(QUIET_SECONDS, TimeUnit.SECONDS, Runnable::run)
            .execute(() -> trimIfQuiet(seen));
    }

    private synchronized void trimIfQuiet(long seen) {
        watching = false;
        if (leases == seen)
            memory.forget();
        else
            uncount(0);
    }
}
