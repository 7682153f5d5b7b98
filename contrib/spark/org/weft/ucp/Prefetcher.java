package org.weft.ucp;

import java.nio.ByteBuffer;

/**
 * Brings what comes next in a direct buffer to this core's cache. A reader that takes a few KiB at
 * a time and works on them is too slow for the processor to see the pattern. This is only a hint,
 * and is safe even on memory that was freed.
 */
public final class Prefetcher {
    private static final int AHEAD = 4096;

    private final ByteBuffer buffer;
    private final long address;
    private int done;

    public Prefetcher(ByteBuffer buffer) {
        this.buffer = buffer;
        address = Native.addressOf(Worker.directSlice(buffer)) - buffer.position();
    }

    /** Call it when the buffer's position has moved on. */
    public void advance() {
        int start = Math.max(done, buffer.position());
        int end = buffer.position() + Math.min(AHEAD, buffer.remaining());
        if (end - start < AHEAD / 2)
            return;
        Native.prefetch(address + start, end - start);
        done = end;
    }
}
