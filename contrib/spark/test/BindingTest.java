package org.weft.test;

import static org.weft.test.Checks.*;

import java.io.IOException;
import java.io.RandomAccessFile;
import java.lang.management.ManagementFactory;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.ReadOnlyBufferException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Future;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.RejectedExecutionException;
import org.weft.ucp.*;

/** The Java binding, with no Spark on the class path. */
public final class BindingTest implements AutoCloseable {
    private static final InetSocketAddress ANY_PORT =
        new InetSocketAddress(InetAddress.getLoopbackAddress(), 0);
    private static final int ID = 7;
    private static final int LARGE = 3 << 20;
    private static final byte[] NO_HEADER = {};

    private final Worker client = new Worker();
    private final Worker server = new Worker();
    private final BlockingQueue<Message> inbox = new LinkedBlockingQueue<>();
    private final BlockingQueue<Endpoint> accepted = new LinkedBlockingQueue<>();
    private final Listener listener = server.listen(ANY_PORT, accepted::add);

    private BindingTest() throws IOException {
        server.handle(ID, inbox::add);
    }

    public static void main(String[] arguments) throws Exception {
        runAll(BindingTest::new, BindingTest.class);
    }

    @Override
    public void close() {
        client.close();
        server.close();
    }

    private Message carry(Endpoint endpoint, BlockingQueue<Message> destination, int length)
        throws Exception {
        byte[] header = randomBytes(length % (Endpoint.HEADER_MAX + 1));
        ByteBuffer data = direct(randomBytes(length + 3)).position(3);
        ByteBuffer target = ByteBuffer.allocateDirect(length + 5).position(5);
        Future<Void> sent = endpoint.send(ID, header, data);
        Message message = next(destination);
        check(Arrays.equals(header, message.header()), "the header differs");
        same((long)length, message.length());
        get(message.receive(target));
        get(sent);
        same(data, target);
        return message;
    }

    void testEverySizeArrivesByAddress() throws Exception {
        Endpoint endpoint = client.connect(server.address());
        for (int length : new int[] {0, 1, 1024, 40_000, 300_001, LARGE})
            carry(endpoint, inbox, length);
    }

    void testServerRepliesToSender() throws Exception {
        BlockingQueue<Message> replies = new LinkedBlockingQueue<>();
        client.handle(ID, replies::add);
        Endpoint endpoint = client.connect(listener.address());
        Endpoint sender = carry(endpoint, inbox, 10).sender();
        same(next(accepted), sender);
        same(endpoint, carry(sender, replies, LARGE).sender());
    }

    void testThreadsKeepTheirOrder() throws Exception {
        Endpoint endpoint = client.connect(listener.address());
        ByteBuffer data = direct(randomBytes(100));
        int[] expected = new int[4];
        for (int thread = 0; thread < expected.length; thread++) {
            int who = thread;
            new Thread(() -> {
                for (int i = 0; i < 500; i++)
                    endpoint.send(ID, ByteBuffer.allocate(8).putInt(who).putInt(i).array(), data);
            }).start();
        }
        for (int i = 0; i < expected.length * 500; i++) {
            Message message = next(inbox);
            ByteBuffer header = ByteBuffer.wrap(message.header());
            same(expected[header.getInt()]++, header.getInt());
            message.discard();
        }
    }

    void testDiscardingAndTruncationFreeTheSender() throws Exception {
        Endpoint endpoint = client.connect(listener.address());
        ByteBuffer data = ByteBuffer.allocateDirect(LARGE);
        Future<Void> first = endpoint.send(ID, NO_HEADER, data);
        Future<Void> second = endpoint.send(ID, NO_HEADER, data);
        Message discarded = next(inbox);
        discarded.discard();
        fails(IOException.class, "already", () -> get(discarded.receive(data)));
        fails(IOException.class, "runcated",
              () -> get(next(inbox).receive(ByteBuffer.allocateDirect(9))));
        get(first);
        get(second);
    }

    void testCloseDeliversWhatWasSent() throws Exception {
        Endpoint endpoint = client.connect(listener.address());
        carry(endpoint, inbox, 1);
        endpoint.send(ID, new byte[] {42}, direct(NO_HEADER));
        get(endpoint.close());
        same((byte)42, next(inbox).header()[0]);
        get(next(accepted).ended());
        fails(IOException.class, "closed",
              () -> get(endpoint.send(ID, NO_HEADER, direct(NO_HEADER))));
    }

    void testLostPeerFailsSends() throws Exception {
        Endpoint endpoint = client.connect(listener.address());
        Future<Void> sent = endpoint.send(ID, NO_HEADER, ByteBuffer.allocateDirect(LARGE));
        next(inbox);
        server.close();
        fails(IOException.class, "", () -> get(sent));
        get(endpoint.ended());
    }

    void testClosedWorkerFailsEverything() throws Exception {
        Endpoint endpoint = client.connect(listener.address());
        ByteBuffer data = ByteBuffer.allocateDirect(LARGE);
        Future<Void> sent = endpoint.send(ID, NO_HEADER, data);
        Message held = next(inbox);
        close();
        fails(IOException.class, "", () -> get(sent));
        fails(IOException.class, "closed", () -> get(held.receive(data)));
        fails(IOException.class, "closed", () -> get(endpoint.send(ID, NO_HEADER, data)));
        fails(IOException.class, "closed", client::address);
        fails(RejectedExecutionException.class, "closed", () -> client.execute(() -> {}));
        listener.close();
    }

    void testClosedListenerRefuses() throws Exception {
        listener.close();
        listener.close();
        get(client.connect(listener.address()).ended());
    }

    void testHandlerThatThrowsLosesOnlyItsMessage() throws Exception {
        BlockingQueue<Throwable> reported = new LinkedBlockingQueue<>();
        server.execute(()
                           -> Thread.currentThread().setUncaughtExceptionHandler(
                               (thread, e) -> reported.add(e)));
        server.handle(ID + 1, message -> { throw new IllegalStateException("on purpose"); });
        Endpoint endpoint = client.connect(listener.address());
        get(endpoint.send(ID + 1, NO_HEADER, ByteBuffer.allocateDirect(LARGE)));
        same("on purpose", next(reported).getMessage());
        carry(endpoint, inbox, 10);
    }

    void testBadArgumentsAreRefused() throws Exception {
        Endpoint endpoint = client.connect(listener.address());
        ByteBuffer data = ByteBuffer.allocateDirect(1);
        fails(IllegalArgumentException.class, "direct",
              () -> endpoint.send(ID, NO_HEADER, ByteBuffer.allocate(1)));
        fails(IllegalArgumentException.class, "header",
              () -> endpoint.send(ID, new byte[Endpoint.HEADER_MAX + 1], data));
        fails(IOException.class, "", () -> get(endpoint.send(-1, NO_HEADER, data)));
        fails(IOException.class, "", () -> client.handle(1 << 16, inbox::add));
        fails(IOException.class, "", () -> client.connect(Arrays.copyOf(server.address(), 12)));
        fails(IOException.class, "", () -> client.listen(listener.address(), accepted::add));
        fails(IOException.class, "", () -> new Worker(Map.of("TLS", "pigeon")));
        fails(ReadOnlyBufferException.class, "",
              () -> carry(endpoint, inbox, 1).receive(data.asReadOnlyBuffer()));
    }

    void testIdleWorkersSleep() throws Exception {
        carry(client.connect(listener.address()), inbox, LARGE);
        long before = cpuTime(client) + cpuTime(server);
        Thread.sleep(1000);
        long used = cpuTime(client) + cpuTime(server) - before;
        check(used < 50_000_000, "idle workers used " + used + " ns");
    }

    private static long cpuTime(Worker worker) throws Exception {
        return get(CompletableFuture.supplyAsync(
            ManagementFactory.getThreadMXBean()::getCurrentThreadCpuTime, worker));
    }

    void testFilesAreSentFromMappings() throws Exception {
        byte[] bytes = randomBytes(LARGE);
        Path file = Files.write(Path.of("a file"), bytes);
        try (Memory source = Memory.map(file, 4099, LARGE - 4099);
             Memory target = Memory.allocate(LARGE - 4099)) {
            Future<Void> sent =
                client.connect(listener.address()).send(ID, NO_HEADER, source.buffer());
            get(next(inbox).receive(target.buffer()));
            get(sent);
            same(ByteBuffer.wrap(bytes).position(4099), target.buffer());
            target.forget();
            same(ByteBuffer.allocate(LARGE - 4099), target.buffer());
        }
        check(!Files.readString(Path.of("/proc/self/maps")).contains("a file"), "still mapped");
        fails(IOException.class, "too short", () -> Memory.map(file, 1, LARGE));
        fails(IOException.class, "missing: No such file",
              () -> Memory.map(Path.of("missing"), 0, 1));
    }

    void testPartsAreSentThroughTheirFiles() throws Exception {
        byte[] bytes = randomBytes(3 * LARGE);
        Path path = Files.write(Path.of("sent file"), bytes);
        ByteBuffer target = ByteBuffer.allocateDirect(bytes.length - 4099);
        try (Memory part = Memory.map(path, 4099, target.capacity())) {
            Future<Void> sent = client.connect(listener.address()).send(ID, NO_HEADER, part);
            get(next(inbox).receive(target));
            get(sent);
            same(ByteBuffer.wrap(bytes).position(4099), target);
            // Over shm the sender may copy any share from the mapping.
            if ("tcp".equals(System.getenv("UCX_TLS")))
                check(residentKib("sent file") < bytes.length / 1024 / 2, "it was mapped in");
        }
    }

    void testMemoryClosedEarlyIsFreedWhenSent() throws Exception {
        byte[] bytes = randomBytes(LARGE);
        ByteBuffer target = ByteBuffer.allocateDirect(LARGE);
        Endpoint endpoint = client.connect(listener.address());
        try (Memory part = Memory.map(Files.write(Path.of("early file"), bytes), 0, LARGE)) {
            fails(IllegalArgumentException.class, "header", () -> endpoint.send(ID, bytes, part));
            endpoint.send(ID, NO_HEADER, part).cancel(false);
        }
        same(1, countOpen("early file"));
        get(next(inbox).receive(target));
        same(ByteBuffer.wrap(bytes), target);
        eventually("it is closed", () -> countOpen("early file") == 0);
    }

    void testPartsKeepFewFilesOpen() throws Exception {
        Path path = Files.write(Path.of("shared file"), randomBytes(LARGE));
        Endpoint endpoint = client.connect(listener.address());
        ByteBuffer target = ByteBuffer.allocateDirect(LARGE);
        for (int round = 0; round < 2; round++) {
            List<Memory> parts = new ArrayList<>();
            while (parts.size() < 300)
                parts.add(Memory.map(path, 0, LARGE));
            same(256, countOpen("shared file"));
            Future<Void> sent = endpoint.send(ID, NO_HEADER, parts.get(299));
            get(next(inbox).receive(target));
            get(sent);
            same(parts.get(299).buffer(), target);
            parts.forEach(Memory::close);
            same(0, countOpen("shared file"));
        }
    }

    void testClosingAFileTwiceLeavesItToItsPart() throws Exception {
        OpenFile file = new OpenFile(Files.write(Path.of("held file"), randomBytes(100)));
        Memory part = file.map(0, 100);
        file.close();
        file.close();
        same(1, countOpen("held file"));
        fails(IOException.class, "closed", () -> file.map(0, 1));
        part.close();
        same(0, countOpen("held file"));
    }

    private static long residentKib(String file) throws IOException {
        String maps = Files.readString(Path.of("/proc/self/smaps"));
        return Long.parseLong(maps.substring(maps.indexOf(file)).split("Rss: +| kB\nPss:")[1]);
    }

    /** A hole is not in the page cache until it is read. */
    void testPartsAreResidentOnlyWhileHeld() throws Exception {
        try (RandomAccessFile sparse = new RandomAccessFile("sparse file", "rw")) {
            sparse.setLength(0);
            sparse.setLength(5L << 30);
        }
        try (OpenFile file = new OpenFile(Path.of("sparse file"))) {
            try (Memory part = file.map((4L << 30) + 5, (4 << 20) - 9)) {
                file.map(4L << 30, 4096).close();
                check(residentKib("sparse file") >= 4096, "it is not all there");
                same(0L, part.buffer().getLong());
            }
            same(0L, residentKib("sparse file"));
        } finally {
            Files.delete(Path.of("sparse file"));
        }
    }

    void testFileCutShortGivesErrors() throws Exception {
        Path path = Files.write(Path.of("cut file"), randomBytes(LARGE));
        try (OpenFile file = new OpenFile(path)) {
            file.map(0, LARGE).close();
            check(file.isCurrent(), "it is stale");
            Files.write(path, new byte[1]);
            check(!file.isCurrent(), "it is current");
            fails(IOException.class, "cannot map cut file", () -> file.map(0, LARGE));
            fails(IOException.class, "too short", () -> file.read(0, direct(new byte[2])));
            file.close();
            fails(IOException.class, "closed", () -> file.map(0, 1));
        }
    }
}
