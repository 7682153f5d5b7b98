package org.weft.ucp;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.concurrent.CompletableFuture;

/** A connection from a worker to one peer. Messages arrive in the order sent. */
public final class Endpoint {
    /** The longest header, in bytes. */
    public static final int HEADER_MAX = Native.HEADER_MAX;

    private final Worker worker;
    private final long handle;
    private final CompletableFuture<IOException> ended = new CompletableFuture<>();
    private IOException end;

    Endpoint(Worker worker, long handle) {
        this.worker = worker;
        this.handle = handle;
    }

    /**
     * Sends a header and the remaining bytes of a direct buffer to the peer's handler for {@code
     * id}. Leave those bytes alone until the result is complete. The buffer's position stays.
     */
    public CompletableFuture<Void> send(int id, byte[] header, ByteBuffer data) {
        return send(id, header, data, Memory.Source.NONE);
    }

    /**
     * Sends all of it. It may be closed at once, and is then freed when it has gone. Part of a file
     * is taken through its descriptor where the transport can, which is cheaper than its buffer.
     */
    public CompletableFuture<Void> send(int id, byte[] header, Memory data) {
        ByteBuffer bytes = data.hold();
        try {
            CompletableFuture<Void> sent = send(id, header, bytes, data.source);
            // A copy, since cancelling a stage would skip its action.
            return sent.whenComplete((done, failure) -> data.release()).copy();
        } catch (RuntimeException e) {
            data.release();
            throw e;
        }
    }

    private CompletableFuture<Void> send(int id, byte[] header, ByteBuffer data,
                                         Memory.Source source) {
        if (header.length > HEADER_MAX)
            throw new IllegalArgumentException("a header has at most " + HEADER_MAX + " bytes");
        byte[] copy = header.clone();
        ByteBuffer bytes = Worker.directSlice(data);
        return worker.start(bytes, ucp -> {
            if (end != null)
                throw end;
            return Native.send(ucp, handle, id, copy, bytes, source.descriptor(), source.offset());
        });
    }

    /** Completes, with the reason, when the peer is lost or either side closes. */
    public CompletableFuture<IOException> ended() {
        return ended.copy();
    }

    /** Closes once what was sent has gone. */
    public CompletableFuture<Void> close() {
        return disconnect(new IOException("the endpoint is closed"), false);
    }

    /** Closes now. Operations under way fail. */
    public CompletableFuture<Void> abort(IOException reason) {
        return disconnect(reason, true);
    }

    private CompletableFuture<Void> disconnect(IOException reason, boolean force) {
        return worker.start(null, ucp -> {
            if (end != null)
                return 0;
            end = reason;
            worker.forget(handle);
            long request = Native.disconnect(ucp, handle, force);
            ended.complete(reason);
            return request;
        });
    }
}
