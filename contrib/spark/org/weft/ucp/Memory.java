package org.weft.ucp;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.charset.Charset;
import java.nio.file.Path;

/**
 * Memory outside the heap that is freed by {@link #close} and not by the collector. As in C,
 * touching it afterwards crashes the process. Buffers from {@link ByteBuffer#allocateDirect} serve
 * for messages just as well, and have no such risk.
 */
public final class Memory implements AutoCloseable {
    private static final Charset FILE_NAMES =
        Charset.forName(System.getProperty("native.encoding"));

    private final boolean writable;
    private ByteBuffer mapping;

    private Memory(ByteBuffer mapping, boolean writable) {
        this.mapping = mapping;
        this.writable = writable;
    }

    /** Zeroed memory, on huge pages where possible. A page costs nothing until it is touched. */
    public static Memory allocate(int length) throws IOException {
        try {
            return new Memory(Native.allocate(length), true);
        } catch (IOException e) {
            throw new IOException("cannot allocate " + length + " bytes: " + e.getMessage(), e);
        }
    }

    /** Maps part of a file for reading, and waits until the disk has delivered it. */
    public static Memory map(Path file, long offset, int length) throws IOException {
        if (offset < 0 || length <= 0)
            throw new IllegalArgumentException("cannot map " + length + " bytes at " + offset);
        try {
            return new Memory(Native.map((file + "\0").getBytes(FILE_NAMES), offset, length),
                              false);
        } catch (IOException e) {
            throw new IOException("cannot map " + file + ": " + e.getMessage(), e);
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
            Native.forget(mapping);
    }

    @Override
    public synchronized void close() {
        if (mapping != null)
            Native.unmap(mapping);
        mapping = null;
    }
}
