package org.weft.ucp;

import java.io.EOFException;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ReadOnlyBufferException;
import java.nio.charset.Charset;
import java.nio.file.Path;

/**
 * A file from which parts are read or mapped. All the parts lie in one mapping, because making or
 * removing a mapping has to wait for every copy from this process, and holds up the next.
 */
public final class OpenFile implements AutoCloseable {
    private static final Charset FILE_NAMES =
        Charset.forName(System.getProperty("native.encoding"));

    private final Path path;
    private final int descriptor;
    private final long size;

    // Each of those who hold the descriptor also holds the mapping, and so does each part.
    private int descriptorHolders = 1;
    private int mappingHolders = 1;
    private long mapping;

    public OpenFile(Path path) throws IOException {
        this.path = path;
        try {
            descriptor = Native.openFile((path + "\0").getBytes(FILE_NAMES));
        } catch (IOException e) {
            throw failure("open", e);
        }
        size = Native.linkedSize(descriptor);
    }

    /** Keeps it open until one more {@link #close}. */
    public synchronized OpenFile retain() throws IOException {
        if (descriptorHolders == 0)
            throw new IOException("the file is closed");
        descriptorHolders++;
        mappingHolders++;
        return this;
    }

    /** False if the file has been deleted or replaced, or its size has changed. */
    public boolean isCurrent() throws IOException {
        try (OpenFile held = retain()) {
            return size >= 0 && Native.linkedSize(held.descriptor) == size;
        }
    }

    /** Fills the rest of a direct buffer, whose position stays. */
    public void read(long offset, ByteBuffer target) throws IOException {
        if (target.isReadOnly())
            throw new ReadOnlyBufferException();
        try (OpenFile held = retain()) {
            checkRange(offset, target.remaining());
            Native.read(held.descriptor, offset, Worker.directSlice(target));
        } catch (IOException e) {
            throw failure("read", e);
        }
    }

    /**
     * Waits until the disk has delivered the part, which then outlives {@link #close}. As with any
     * mapping, the file must not be cut short while the part is in use.
     */
    public Memory map(long offset, int length) throws IOException {
        try (OpenFile held = retain()) {
            checkRange(offset, length);
            long start = held.mapping();
            ByteBuffer part = Native.load(start, offset, length);
            synchronized (this) {
                mappingHolders++;
            }
            return new Memory(part, false, () -> {
                Native.unload(start, size, offset, length);
                releaseMapping();
            });
        } catch (IOException e) {
            throw failure("map", e);
        }
    }

    @Override
    public void close() {
        boolean isLast;
        synchronized (this) {
            if (descriptorHolders == 0)
                return;
            isLast = --descriptorHolders == 0;
        }
        if (isLast)
            Native.closeFile(descriptor);
        releaseMapping();
    }

    private void checkRange(long offset, int length) throws EOFException {
        if (offset < 0 || length < 0)
            throw new IllegalArgumentException("there are no " + length + " bytes at " + offset);
        if (offset > size - length)
            throw new EOFException("the file is too short");
    }

    private synchronized long mapping() throws IOException {
        if (mapping == 0)
            mapping = Native.map(descriptor, size);
        return mapping;
    }

    private synchronized void releaseMapping() {
        if (--mappingHolders == 0 && mapping != 0)
            Native.unmap(mapping, size);
    }

    private IOException failure(String verb, IOException cause) {
        return new IOException("cannot " + verb + " " + path + ": " + cause.getMessage(), cause);
    }
}
