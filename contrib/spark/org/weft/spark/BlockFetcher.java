package org.weft.spark;

import com.codahale.metrics.Counter;
import java.io.IOException;
import java.io.InterruptedIOException;
import java.net.InetSocketAddress;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.RejectedExecutionException;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.network.util.TransportConf;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import org.weft.ucp.Endpoint;
import org.weft.ucp.Message;
import org.weft.ucp.Worker;

/**
 * Keeps a connection to each executor that we read from, and decides what follows a failure. What
 * Weft cannot reach or is refused goes to Netty, which either gets it or knows how to tell Spark
 * that the executor or the block is gone. All state belongs to the worker's thread.
 */
final class BlockFetcher implements Connection.Outcomes {
    interface Directory {
        /** Gives null if the executor does not use Weft, or is gone. May wait. */
        Protocol.Location find(String executor) throws Exception;
    }

    private interface Handler {
        void handle(Connection connection, Message message) throws IOException;
    }

    /** An executor is being looked up, or has a connection, or else is left to Netty. */
    private static final class Peer {
        List<Fetch> waiting = new ArrayList<>();
        Connection connection;
    }

    private static final Logger LOG = LoggerFactory.getLogger(BlockFetcher.class);
    private static final int SECONDS_ON_NETTY = 120;

    final Counter bytesFetched = new Counter();
    final Counter blocksFetched = new Counter();
    final Counter blocksRetried = new Counter();
    final Counter blocksLeftToNetty = new Counter();

    private final Worker worker;
    private final BufferPool pool;
    private final Executor disk;
    private final Executor waiter;
    private final TransportConf conf;
    private final Directory directory;
    private final Consumer<Fetch> netty;
    private final Map<String, Peer> peers = new HashMap<>();
    private final Map<Endpoint, Connection> connections = new HashMap<>();

    /** {@code waiter} runs what may wait long for the driver, the name service or Netty. */
    BlockFetcher(Worker worker, BufferPool pool, Executor disk, Executor waiter, TransportConf conf,
                 Directory directory, Consumer<Fetch> netty) throws IOException {
        this.worker = worker;
        this.pool = pool;
        this.disk = disk;
        this.waiter = waiter;
        this.conf = conf;
        this.directory = directory;
        this.netty = netty;
        worker.handle(Protocol.PART, message -> dispatch(message, Connection::onPart));
        worker.handle(Protocol.REFUSAL, message -> dispatch(message, Connection::onRefusal));
    }

    /** From any thread. */
    void start(Fetch fetch) {
        onWorker(() -> route(fetch), () -> leaveToNetty(fetch));
    }

    private void onWorker(Runnable task, Runnable ifClosed) {
        try {
            worker.execute(task);
        } catch (RejectedExecutionException e) {
            ifClosed.run();
        }
    }

    private void route(Fetch fetch) {
        Peer peer = peers.computeIfAbsent(fetch.executor(), this::lookUp);
        if (peer.waiting != null)
            peer.waiting.add(fetch);
        else if (peer.connection != null)
            peer.connection.ask(fetch);
        else
            leaveToNetty(fetch);
    }

    private Peer lookUp(String executor) {
        Peer peer = new Peer();
        waiter.execute(() -> {
            Runnable next = locate(executor, peer);
            onWorker(() -> {
                List<Fetch> waiting = peer.waiting;
                peer.waiting = null;
                next.run();
                waiting.forEach(this::route);
            }, () -> peer.waiting.forEach(this::leaveToNetty));
        });
        return peer;
    }

    /** Does the waiting, and gives what the worker is to do next. */
    private Runnable locate(String executor, Peer peer) {
        try {
            Protocol.Location location = directory.find(executor);
            if (location == null)
                return () -> shun(executor, "it is gone or does not use Weft");
            InetSocketAddress address = location.resolve();
            return () -> connect(executor, peer, address, location.secret());
        } catch (Exception e) {
            return () -> shun(executor, "the driver did not say where it is: " + e);
        }
    }

    private void connect(String executor, Peer peer, InetSocketAddress address, String secret) {
        try {
            Endpoint endpoint = worker.connect(address);
            Connection connection =
                new Connection(endpoint, secret, worker, pool, disk, conf, this);
            peer.connection = connection;
            connections.put(endpoint, connection);
            endpoint.ended().thenAccept(reason -> {
                connections.remove(endpoint);
                peers.remove(executor);
                // Netty would only sit through the same silence.
                if (!connection.hasAnswered() && !(reason instanceof InterruptedIOException))
                    shun(executor, "cannot connect to " + address + ": " + reason.getMessage());
                connection.onEnd(reason);
            });
        } catch (IOException e) {
            shun(executor, "cannot connect to " + address + ": " + e.getMessage());
        }
    }

    private void shun(String executor, String reason) {
        LOG.warn("Weft leaves executor {} to Netty for {} s: {}", executor, SECONDS_ON_NETTY,
                 reason);
        Peer shunned = new Peer();
        shunned.waiting = null;
        peers.put(executor, shunned);
        CompletableFuture.delayedExecutor(SECONDS_ON_NETTY, TimeUnit.SECONDS, worker)
            .execute(() -> peers.remove(executor, shunned));
    }

    private void leaveToNetty(Fetch fetch) {
        blocksLeftToNetty.inc(fetch.blocks().size());
        waiter.execute(() -> netty.accept(fetch));
    }

    private void dispatch(Message message, Handler handler) {
        Connection connection = connections.get(message.sender());
        if (connection == null) {
            message.discard();
            return;
        }
        try {
            handler.handle(connection, message);
        } catch (IOException | RuntimeException e) {
            message.discard();
            message.sender().abort(new IOException(e));
        }
    }

    @Override
    public void arrived(Fetch fetch, String block, ManagedBuffer data) {
        blocksFetched.inc();
        bytesFetched.inc(data.size());
        fetch.listener().onBlockFetchSuccess(block, data);
    }

    @Override
    public void refused(Fetch fetch, String block, String reason) {
        LOG.warn("Weft leaves {} to Netty: executor {} says {}", block, fetch.executor(), reason);
        leaveToNetty(fetch.again(List.of(block)));
    }

    @Override
    public void lost(Fetch fetch, List<String> blocks, Throwable cause) {
        Peer peer = peers.get(fetch.executor());
        boolean isShunned = peer != null && peer.waiting == null && peer.connection == null;
        if (isShunned) {
            leaveToNetty(fetch.again(blocks));
        } else if (fetch.retries() >= conf.maxIORetries()) {
            fetch.fail(blocks, new IOException("Weft lost executor " + fetch.executor() + ": " +
                                                   cause.getMessage(),
                                               cause));
        } else {
            LOG.warn("Weft asks executor {} again for {} blocks: {}", fetch.executor(),
                     blocks.size(), cause.getMessage());
            blocksRetried.inc(blocks.size());
            // A broken connection is mended at once. If that does not help, give the cause time.
            long delay = fetch.retries() == 0 ? 0 : conf.ioRetryWaitTimeMs();
            CompletableFuture.delayedExecutor(delay, TimeUnit.MILLISECONDS, Runnable::run)
                .execute(() -> start(fetch.again(blocks)));
        }
    }
}
