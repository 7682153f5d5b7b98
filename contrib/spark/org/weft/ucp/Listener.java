package org.weft.ucp;

import java.net.InetSocketAddress;
import java.util.function.Consumer;

/** Accepts every client that reaches an IP address and port. */
public final class Listener implements AutoCloseable {
    final Consumer<Endpoint> handler;

    private final Worker worker;
    private final long port;
    private final InetSocketAddress address;

    Listener(Worker worker, long port, InetSocketAddress address, Consumer<Endpoint> handler) {
        this.worker = worker;
        this.port = port;
        this.address = address;
        this.handler = handler;
    }

    /** With the port that was really bound. */
    public InetSocketAddress address() {
        return address;
    }

    /** The endpoints that it accepted live on. */
    @Override
    public void close() {
        worker.stopListening(port, this);
    }
}
