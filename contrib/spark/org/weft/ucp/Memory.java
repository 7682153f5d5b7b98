package org.weft.ucp;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.file.Path;

/**
 * Memory outside the heap that is freed by {@link #close} and not by the collector. As in C,
 * touching it afterwards crashes the process. Buffers from {@link ByteBuffer#allocateDirect} serve
 * for messages just as well, and have no such risk.
 */
public final class Memory implements AutoCloseable {
    /** The open file that the memory maps, and from where. */
    record Source(int descriptor, long offset) {
        static final Source NONE = new Source(-1, 0);
    }

    final Source source;

    private final boolean writable;
    private final Runnable free;
    private ByteBuffer mapping;
    private int holders = 1;

    Memory(ByteBuffer mapping, boolean writable, Source source, Runnable free) {
        this.source = source;
        this.mapping = mapping;
        this.writable = writable;
        this.free = free;
    }

    /** Zeroed memory, on huge pages where possible. A page costs nothing until it is touched. */
    public static Memory allocate(int length) throws IOException {
        try {
            ByteBuffer mapping = Native.allocate(length);
            return new Memory(mapping, true, Source.NONE,
                              () -> Native.unmap(Native.addressOf(mapping), length));
        } catch (IOException e) {
            throw new IOException("cannot allocate " + length + " bytes: " + e.getMessage(), e);
        }
    }

    /** Maps part of a file for reading, as {@link OpenFile#map} does. */
    public static Memory map(Path file, long offset, int length) throws IOException {
        try (OpenFile open = new OpenFile(file)) {
            return open.map(offset, length);
        }
    }

    /** A new view of all of it. */
    public synchronized ByteBuffer buffer() {
        if (mapping == null)
            throw new IllegalStateException("this memory is closed");
        return writable ? mapping.duplicate() : mapping.asReadOnlyBuffer();
    }

    /** Gives allocated pages back to the system. They stay usable, and read as zeros. */
    public synchronized void forget() {
        if (mapping != null && writable)
            Native.forget(Native.addressOf(mapping), mapping.capacity());
    }

    @Override
    public synchronized void close() {
        if (mapping != null)
            release();
        mapping = null;
    }

    /** Like {@link #buffer}, and nothing is freed until {@link #release}. */
    synchronized ByteBuffer hold() {
        ByteBuffer view = buffer();
        holders++;
        return view;
    }

    synchronized void release() {
        if (--holders == 0)
            free.run();
    }
}
