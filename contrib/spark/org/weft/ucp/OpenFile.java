package org.weft.ucp;

import java.io.EOFException;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ReadOnlyBufferException;
import java.nio.charset.Charset;
import java.nio.file.Path;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Semaphore;

/**
 * A file from which parts are read or mapped. All the parts lie in one mapping, because making or
 * removing a mapping has to wait for every copy from this process, and holds up the next.
 */
public final class OpenFile implements AutoCloseable {
    private static final Charset FILE_NAMES =
        Charset.forName(System.getProperty("native.encoding"));
    /** A fault maps cached neighbours too, within an aligned stretch of at most this length. */
    private static final long STRETCH = 2 << 20;
    /** Parts keep this many files open. Those of any more are sent from the mapping alone. */
    private static final Semaphore LENDERS = new Semaphore(256);

    private final Path path;
    private final int descriptor;
    private final long size;

    /** How many parts reach into each stretch of the mapping that has any, by its address. */
    private final Map<Long, Integer> partsIn = new ConcurrentHashMap<>();
    private int holders = 1;
    private int borrowers;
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
        if (holders == 0)
            throw new IOException("the file is closed");
        holders++;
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
     * Waits until the disk has delivered the part, which then outlives {@link #close} and may keep
     * the descriptor open. As with any mapping, the file must not be cut short while the part is in
     * use.
     */
    public Memory map(long offset, int length) throws IOException {
        if (length <= 0)
            throw new IllegalArgumentException("cannot map " + length + " bytes");
        try (OpenFile held = retain()) {
            checkRange(offset, length);
            long start = held.addPart(offset, length);
            Memory.Source source =
                lend() ? new Memory.Source(descriptor, offset) : Memory.Source.NONE;
            Runnable free = () -> {
                removePart(start, length);
                if (source != Memory.Source.NONE)
                    takeBack();
            };
            try {
                return new Memory(Native.load(start, length), false, source, free);
            } catch (IOException | Error e) {
                free.run();
                throw e;
            }
        } catch (IOException e) {
            throw failure("map", e);
        }
    }

    @Override
    public synchronized void close() {
        if (holders == 0 || --holders > 0)
            return;
        closeIfUnused();
        unmapIfUnused();
    }

    private synchronized boolean lend() {
        if (borrowers == 0 && !LENDERS.tryAcquire())
            return false;
        borrowers++;
        return true;
    }

    private synchronized void takeBack() {
        if (--borrowers == 0)
            LENDERS.release();
        closeIfUnused();
    }

    private void closeIfUnused() {
        if (holders == 0 && borrowers == 0)
            Native.closeFile(descriptor);
    }

    private void checkRange(long offset, int length) throws EOFException {
        if (offset < 0)
            throw new IllegalArgumentException("there is nothing at offset " + offset);
        if (offset > size - length)
            throw new EOFException("the file is too short");
    }

    private synchronized long addPart(long offset, int length) throws IOException {
        if (mapping == 0)
            mapping = Native.map(descriptor, size);
        long start = mapping + offset;
        for (long stretch = start & -STRETCH; stretch < start + length; stretch += STRETCH)
            partsIn.merge(stretch, 1, Integer::sum);
        return start;
    }

    /**
     * Mapped pages count as this process's memory, so those that no other part needs are dropped.
     * That is too slow to do under the lock. A part that begins meanwhile faults them in again.
     */
    private void removePart(long start, int length) {
        for (long stretch = start & -STRETCH; stretch < start + length; stretch += STRETCH) {
            long first = Math.max(stretch, mapping);
            if (partsIn.get(stretch) == 1)
                Native.forget(first, Math.min(stretch + STRETCH, mapping + size) - first);
            leave(stretch);
        }
    }

    private synchronized void leave(long stretch) {
        partsIn.compute(stretch, (same, parts) -> parts == 1 ? null : parts - 1);
        unmapIfUnused();
    }

    private void unmapIfUnused() {
        if (holders == 0 && partsIn.isEmpty() && mapping != 0)
            Native.unmap(mapping, size);
    }

    private IOException failure(String verb, IOException cause) {
        return new IOException("cannot " + verb + " " + path + ": " + cause.getMessage(), cause);
    }
}
