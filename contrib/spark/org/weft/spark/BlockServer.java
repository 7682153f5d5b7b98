package org.weft.spark;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.file.Path;
import java.security.MessageDigest;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.RejectedExecutionException;
import org.weft.spark.BufferPool.Lease;
import org.weft.ucp.Endpoint;
import org.weft.ucp.Memory;
import org.weft.ucp.Message;
import org.weft.ucp.OpenFile;
import org.weft.ucp.Worker;

/** Sends shuffle blocks, straight from their files, to the executors that ask for them. */
final class BlockServer {
    record Segment(Path file, long offset, long length) {}

    interface Resolver {
        /** Throws if there is no such block. May wait for the disk. */
        Segment find(String name) throws IOException;
    }

    /** What one reader may have on its way. A slow one thus holds up only itself. */
    static final int WINDOW = 32 << 20;
    /** Small beside the window, so that the next batches are loaded while one is on its way. */
    private static final int BATCH = 4 << 20;
    /**
     * Below this, mapping the pages and dropping them again cost more than a read. It also keeps a
     * thousand readers within vm.max_map_count.
     */
    private static final int MAP_MIN = 1 << 20;
    /**
     * Bytes that were read count this many times, so that they are still in the cache when sent.
     */
    private static final int READ_WEIGHT = 4;
    /** Each part counts as at least this, so that a batch of tiny ones is soon on its way. */
    private static final int PART_COST_MIN = BATCH / 16;

    private static final Data NO_DATA = new Data(ByteBuffer.allocateDirect(0), () -> {});

    private final Worker worker;
    private final BufferPool pool;
    private final Executor disk;
    private final Resolver resolver;
    private final FileCache files;
    private final String secret = UUID.randomUUID().toString();
    private final int port;
    /** Only the worker's thread uses this. */
    private final Map<Endpoint, Reader> readers = new HashMap<>();

    BlockServer(Worker worker, InetAddress address, BufferPool pool, Executor disk, FileCache files,
                Resolver resolver) throws IOException {
        this.worker = worker;
        this.pool = pool;
        this.disk = disk;
        this.resolver = resolver;
        this.files = files;
        worker.handle(Protocol.REQUEST, this::onRequest);
        port = worker.listen(new InetSocketAddress(address, 0), this::onReader).address().getPort();
    }

    Protocol.Location location(String host) {
        return new Protocol.Location(host, port, secret);
    }

    private void onReader(Endpoint endpoint) {
        readers.put(endpoint, new Reader(endpoint));
        endpoint.ended().thenRun(() -> readers.remove(endpoint).drop());
    }

    private void onRequest(Message message) {
        Reader reader = readers.get(message.sender());
        try {
            Protocol.Request request = Protocol.Request.decode(message.header());
            if (reader == null || message.length() > Protocol.REQUEST_MAX ||
                !MessageDigest.isEqual(secret.getBytes(UTF_8), request.secret().getBytes(UTF_8)))
                throw new IOException("it is not from this application");
            Lease names = pool.lease((int)message.length());
            message.receive(names.buffer()).whenComplete((done, failure) -> {
                if (failure == null)
                    reader.add(request.firstBlock(),
                               UTF_8.decode(names.buffer()).toString().split("\n"));
                else
                    reader.endpoint.abort(new IOException(failure));
                names.close();
            });
        } catch (IOException | RuntimeException e) {
            message.discard();
            if (reader != null)
                reader.endpoint.abort(new IOException("refused a request", e));
        }
    }

    /** Bytes that are ready to go, and what frees them afterwards. */
    private record Data(int length, Sender sender, Runnable free) {
        interface Sender {
            CompletableFuture<Void> send(Endpoint to, int type, byte[] header);
        }

        Data(ByteBuffer bytes, Runnable free) {
            this(bytes.remaining(), (to, type, header) -> to.send(type, header, bytes), free);
        }
    }

    private Data load(Path path, long offset, int length) throws IOException {
        try (OpenFile file = files.open(path)) {
            if (length >= MAP_MIN) {
                Memory part = file.map(offset, length);
                return new Data(length,
                                (to, type, header) -> to.send(type, header, part), part::close);
            }
            Lease lease = pool.lease(length);
            try {
                file.read(offset, lease.buffer());
                return new Data(lease.buffer(), lease::close);
            } catch (IOException | RuntimeException e) {
                lease.close();
                throw e;
            }
        }
    }

    private static final class Wanted {
        final long number;
        final String name;
        Segment segment;
        long sent;

        Wanted(long number, String name) {
            this.number = number;
            this.name = name;
        }
    }

    /** A part or a refusal, ready to be sent. */
    private record Answer(int type, byte[] header, Data data, boolean endsBlock) {
        int cost() {
            int length = data.length;
            return Math.max(PART_COST_MIN, length < MAP_MIN ? READ_WEIGHT * length : length);
        }
    }

    /** One connection. At most one disk thread at a time works for it. */
    private final class Reader {
        final Endpoint endpoint;

        private final ArrayDeque<Wanted> queue = new ArrayDeque<>();
        private int inFlight;
        private boolean serving;

        Reader(Endpoint endpoint) {
            this.endpoint = endpoint;
        }

        synchronized void add(long firstNumber, String[] names) {
            for (int i = 0; i < names.length; i++)
                queue.add(new Wanted(firstNumber + i, names[i]));
            resume();
        }

        synchronized void drop() {
            queue.clear();
        }

        /** Waiting for room for a batch wakes a thread once for many parts. */
        private synchronized void resume() {
            if (!serving && !queue.isEmpty() && inFlight <= WINDOW - BATCH) {
                serving = true;
                disk.execute(this::serve);
            }
        }

        private synchronized Wanted next() {
            return queue.peek();
        }

        /**
         * Loads a batch and then lets other readers have the thread. Sending them together wakes
         * each worker once.
         */
        private void serve() {
            List<Answer> batch = new ArrayList<>();
            try {
                Wanted block;
                for (int spent = 0; spent < BATCH && (block = next()) != null;) {
                    Answer answer = nextAnswer(block);
                    batch.add(answer);
                    spent += answer.cost();
                    count(answer);
                }
            } finally {
                sendAll(batch);
                synchronized (this) {
                    serving = false;
                    resume();
                }
            }
        }

        private Answer nextAnswer(Wanted block) {
            Data data;
            try {
                if (block.segment == null)
                    block.segment = resolver.find(block.name);
                int length = (int)Math.min(Protocol.PART_MAX, block.segment.length - block.sent);
                data = load(block.segment.file, block.segment.offset + block.sent, length);
            } catch (Exception | LinkageError e) { // Scala declares none, and Spark may differ.
                byte[] header = new Protocol.Refusal(block.number, e.toString()).encode();
                return new Answer(Protocol.REFUSAL, header, NO_DATA, true);
            }
            byte[] header =
                new Protocol.Part(block.number, block.sent, block.segment.length).encode();
            block.sent += data.length;
            return new Answer(Protocol.PART, header, data, block.sent == block.segment.length);
        }

        private synchronized void count(Answer answer) {
            inFlight += answer.cost();
            if (answer.endsBlock)
                queue.poll();
        }

        private void sendAll(List<Answer> batch) {
            try {
                worker.execute(() -> batch.forEach(this::send));
            } catch (RejectedExecutionException closed) {
                batch.forEach(answer -> answer.data.free.run());
            }
        }

        private void send(Answer answer) {
            answer.data.sender.send(endpoint, answer.type, answer.header)
                .whenComplete((done, failure) -> {
                    answer.data.free.run();
                    // The reader would otherwise wait for this part until its time ran out.
                    if (failure != null)
                        endpoint.abort(new IOException(failure));
                    synchronized (this) {
                        inFlight -= answer.cost();
                        resume();
                    }
                });
        }
    }
}
