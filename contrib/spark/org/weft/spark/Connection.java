package org.weft.spark;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.stream.Collectors.groupingBy;
import static java.util.stream.Collectors.mapping;
import static java.util.stream.Collectors.toList;

import java.io.IOException;
import java.io.InterruptedIOException;
import java.net.ProtocolException;
import java.util.IdentityHashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.TimeUnit;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.network.util.TransportConf;
import org.weft.ucp.Endpoint;
import org.weft.ucp.Message;

/**
 * The blocks that we await from one executor. Whatever takes a block out of {@code awaited} reports
 * its outcome, so each has exactly one. Only the worker's thread comes here.
 */
final class Connection {
    interface Outcomes {
        void arrived(Fetch fetch, String block, ManagedBuffer data);

        /** The executor answered that it cannot send this. */
        void refused(Fetch fetch, String block, String reason);

        void lost(Fetch fetch, List<String> blocks, Throwable cause);
    }

    private static final class Block {
        final Fetch fetch;
        final String name;
        Sink sink;
        long size;
        long offered;
        CompletableFuture<?> parts = CompletableFuture.completedFuture(null);

        Block(Fetch fetch, String name) {
            this.fetch = fetch;
            this.name = name;
        }

        /** Its memory is not free until the library has let go of it. */
        void abandon() {
            if (sink != null)
                parts.whenComplete((done, failure) -> sink.abandon());
        }
    }

    private final Endpoint endpoint;
    private final String secret;
    private final Executor worker;
    private final BufferPool pool;
    private final Sink.Spooler spooler;
    private final TransportConf conf;
    private final Outcomes outcomes;
    private final Map<Long, Block> awaited = new LinkedHashMap<>();
    private long nextNumber;
    private long lastHeard;
    private boolean hasAnswered;
    private boolean watching;

    Connection(Endpoint endpoint, String secret, Executor worker, BufferPool pool, Executor disk,
               TransportConf conf, Outcomes outcomes) {
        this.endpoint = endpoint;
        this.secret = secret;
        this.worker = worker;
        this.pool = pool;
        this.spooler = new Sink.Spooler(pool, disk);
        this.conf = conf;
        this.outcomes = outcomes;
    }

    boolean hasAnswered() {
        return hasAnswered;
    }

    void ask(Fetch fetch) {
        long first = nextNumber;
        if (awaited.isEmpty())
            lastHeard = System.nanoTime();
        for (String name : fetch.blocks())
            awaited.put(nextNumber++, new Block(fetch, name));
        watch();
        try {
            for (int i = 0; i < fetch.blocks().size(); i += Protocol.BLOCKS_PER_REQUEST) {
                int end = Math.min(i + Protocol.BLOCKS_PER_REQUEST, fetch.blocks().size());
                sendRequest(first + i, fetch.blocks().subList(i, end));
            }
        } catch (IOException e) {
            endpoint.abort(e);
        }
    }

    private void sendRequest(long first, List<String> names) throws IOException {
        byte[] text = String.join("\n", names).getBytes(UTF_8);
        BufferPool.Lease lease = pool.lease(text.length);
        endpoint
            .send(Protocol.REQUEST, new Protocol.Request(first, secret).encode(),
                  lease.buffer().put(0, text))
            .whenComplete((done, failure) -> {
                lease.close();
                if (failure != null)
                    endpoint.abort(new IOException(failure.getMessage(), failure));
            });
    }

    void onPart(Message message) throws IOException {
        Protocol.Part part = Protocol.Part.decode(message.header());
        Block block = awaited.get(part.block());
        hear();
        if (block == null) {
            message.discard();
            return;
        }
        if (block.sink == null)
            block.size = part.blockSize();
        if (part.offset() != block.offered ||
            message.length() > Math.min(Protocol.PART_MAX, block.size - block.offered))
            throw new ProtocolException("a part of " + block.name + " is out of place");
        if (block.sink == null)
            block.sink = block.fetch.files() == null
                             ? new Sink.InMemory(pool, block.size)
                             : new Sink.OnDisk(spooler, block.fetch.files(), conf);
        block.parts = CompletableFuture.allOf(block.parts, block.sink.take(message, block.offered));
        block.offered += message.length();
        boolean isLast = block.offered == block.size;
        block.parts.whenCompleteAsync((done, failure) -> {
            hear();
            if (failure != null)
                endpoint.abort(
                    new IOException(failure.getCause().getMessage(), failure.getCause()));
            else if (isLast && awaited.remove(part.block()) != null)
                deliver(block);
        }, block.fetch.files() == null ? Runnable::run : worker);
    }

    private void deliver(Block block) {
        ManagedBuffer data;
        try {
            data = block.sink.finish();
        } catch (IOException e) {
            block.abandon();
            outcomes.lost(block.fetch, List.of(block.name), e);
            return;
        }
        try {
            outcomes.arrived(block.fetch, block.name, data);
        } finally {
            data.release();
        }
    }

    void onRefusal(Message message) {
        Protocol.Refusal refusal = Protocol.Refusal.decode(message.header());
        Block block = awaited.remove(refusal.block());
        message.discard();
        hear();
        if (block != null) {
            block.abandon();
            outcomes.refused(block.fetch, block.name, refusal.reason());
        }
    }

    void onEnd(IOException reason) {
        List<Block> blocks = List.copyOf(awaited.values());
        awaited.clear();
        blocks.forEach(Block::abandon);
        Map<Fetch, List<String>> missing = blocks.stream().collect(groupingBy(
            block -> block.fetch, IdentityHashMap::new, mapping(block -> block.name, toList())));
        missing.forEach((fetch, names) -> outcomes.lost(fetch, names, reason));
    }

    private void hear() {
        hasAnswered = true;
        lastHeard = System.nanoTime();
    }

    /** Spark waits for ever, so silence is ours to notice. As in Netty, a limit of 0 is none. */
    private void watch() {
        long limit = conf.connectionTimeoutMs();
        if (watching || awaited.isEmpty() || limit <= 0)
            return;
        long left = limit - TimeUnit.NANOSECONDS.toMillis(System.nanoTime() - lastHeard);
        if (left <= 0) {
            endpoint.abort(new InterruptedIOException("it was silent for " + limit +
                                                      " ms (spark.shuffle.io.connectionTimeout)"));
            return;
        }
        watching = true;
        CompletableFuture.delayedExecutor(left, TimeUnit.MILLISECONDS, worker).execute(() -> {
            watching = false;
            watch();
        });
    }
}
