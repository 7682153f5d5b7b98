package org.weft.ucp;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ReadOnlyBufferException;
import java.util.concurrent.CompletableFuture;

/**
 * An active message. Its handler must receive or discard it, at once or later. Until then, large
 * data waits at the sender.
 */
public final class Message {
    private final Worker worker;
    private final byte[] header;
    private final long length;
    private final Endpoint sender;
    private long data;

    Message(Worker worker, byte[] header, long data, long length, Endpoint sender) {
        this.worker = worker;
        this.header = header;
        this.data = data;
        this.length = length;
        this.sender = sender;
    }

    public byte[] header() {
        return header;
    }

    /** Of the data, in bytes. */
    public long length() {
        return length;
    }

    /** Our endpoint to the sender, or null if none is open. */
    public Endpoint sender() {
        return sender;
    }

    /** Brings the data to a direct buffer's position, which stays. Fails if it does not fit. */
    public CompletableFuture<Void> receive(ByteBuffer target) {
        if (target.isReadOnly())
            throw new ReadOnlyBufferException();
        ByteBuffer room = Worker.directSlice(target);
        return worker.start(room, ucp -> {
            if (data == 0)
                throw new IOException("the message was already received or discarded");
            return Native.receive(ucp, take(), room);
        });
    }

    /** Drops the data, unless it is already being received. */
    public void discard() {
        worker.start(null, ucp -> {
            if (data != 0)
                Native.discard(ucp, take());
            return 0;
        });
    }

    private long take() {
        long taken = data;
        data = 0;
        return taken;
    }
}
