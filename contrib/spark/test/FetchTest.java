package org.weft.spark;

import static org.weft.test.Checks.*;

import java.io.File;
import java.io.FileNotFoundException;
import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.lang.reflect.Proxy;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.Consumer;
import java.util.stream.IntStream;
import org.apache.spark.SparkConf;
import org.apache.spark.network.buffer.FileSegmentManagedBuffer;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.network.shuffle.*;
import org.apache.spark.network.util.MapConfigProvider;
import org.apache.spark.network.util.TransportConf;
import org.apache.spark.shuffle.ShuffleBlockResolver;
import org.weft.ucp.*;

/** The server and the fetcher, without a cluster. A block's name is its offset and length. */
public final class FetchTest implements AutoCloseable, BlockFetchingListener {
    private static final InetAddress LOOPBACK = InetAddress.getLoopbackAddress();
    private static final byte[] BYTES = randomBytes(BlockServer.WINDOW + 99);
    private static final Path FILE = Path.of("shuffle.data");
    private static final String WHOLE = "0+" + BYTES.length;
    private static final String RIGHT = "right", NETTY = "Netty";

    private final Worker reader = new Worker();
    private final Worker holder = new Worker();
    private final ExecutorService threads = Executors.newCachedThreadPool();
    private final BufferPool pool = new BufferPool(8 << 20);
    private final FileCache files =
        new FileCache(CompletableFuture.delayedExecutor(20, TimeUnit.MILLISECONDS, threads));
    private final Map<String, String> outcomes = new ConcurrentHashMap<>();
    private final AtomicInteger callbacks = new AtomicInteger();
    private final Protocol.Location server =
        new BlockServer(holder, LOOPBACK, pool, threads, files, this::find)
            .location(LOOPBACK.getHostAddress());
    private final BlockingQueue<Protocol.Location> detours = new LinkedBlockingQueue<>();
    private final CompletableFuture<Void> stuck = new CompletableFuture<>();
    private final CompletableFuture<Void> unstuck = new CompletableFuture<>();
    private final List<Worker> mocks = new ArrayList<>();
    private BlockFetcher fetcher;
    private String timeout = "120s";

    private FetchTest() throws IOException {}

    public static void main(String[] arguments) throws Exception {
        Files.write(FILE, BYTES);
        runAll(FetchTest::new, FetchTest.class);
    }

    /** Whatever happened, each block had one outcome, and nothing is left in use. */
    @Override
    public void close() throws Exception {
        unstuck.complete(null);
        eventually("the pool is empty", () -> pool.bytesInUse() == 0);
        eventually("nothing is mapped",
                   () -> !Files.readString(Path.of("/proc/self/maps")).contains(FILE.toString()));
        eventually("no file is open", () -> countOpen(FILE.toString()) == 0);
        reader.close();
        holder.close();
        mocks.forEach(Worker::close);
        same(outcomes.size(), callbacks.get());
    }

    private static BlockServer.Segment parse(String name) {
        String[] numbers = name.split("\\+");
        return new BlockServer.Segment(FILE, Long.parseLong(numbers[0]),
                                       Long.parseLong(numbers[1]));
    }

    private BlockServer.Segment find(String name) throws IOException {
        if (name.equals("stuck")) {
            stuck.complete(null);
            unstuck.join();
        }
        if (!name.contains("+"))
            throw new FileNotFoundException(name);
        return parse(name);
    }

    private void note(String block, String outcome) {
        callbacks.incrementAndGet();
        outcomes.put(block, outcome);
    }

    @Override
    public void onBlockFetchSuccess(String block, ManagedBuffer data) {
        int start = (int)parse(block).offset(), end = start + (int)parse(block).length();
        try (InputStream stream = data.createInputStream()) {
            note(block, Arrays.equals(stream.readAllBytes(), Arrays.copyOfRange(BYTES, start, end))
                            ? RIGHT
                            : "wrong");
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
    }

    @Override
    public void onBlockFetchFailure(String block, Throwable cause) {
        note(block, cause.getMessage());
    }

    private void start(DownloadFileManager files, List<String> blocks) throws IOException {
        Map<String, String> settings = Map.of("spark.shuffle.io.connectionTimeout", timeout,
                                              "spark.shuffle.io.retryWait", "0s");
        if (fetcher == null)
            fetcher =
                new BlockFetcher(reader, pool, threads, threads,
                                 new TransportConf("shuffle", new MapConfigProvider(settings)),
                                 executor
                                 -> executor.equals("unknown") ? null
                                    : detours.isEmpty()        ? server
                                                               : detours.remove(),
                                 fetch -> fetch.blocks().forEach(block -> note(block, NETTY)));
        fetcher.start(new Fetch("", 0, "1", blocks, this, files, 0));
    }

    private void expect(String outcome, List<String> blocks) throws Exception {
        eventually("every block has an outcome", () -> outcomes.keySet().containsAll(blocks));
        for (String block : blocks)
            check(outcomes.get(block).contains(outcome), block + ": " + outcomes.get(block));
    }

    private void fetch(String outcome, String... blocks) throws Exception {
        start(null, List.of(blocks));
        expect(outcome, List.of(blocks));
    }

    /** The next connection goes to a server that answers each request in this way. */
    private Listener mock(Consumer<Endpoint> answer) throws IOException {
        Worker worker = new Worker();
        mocks.add(worker);
        worker.handle(Protocol.REQUEST, request -> {
            request.discard();
            answer.accept(request.sender());
        });
        Listener listener = worker.listen(new InetSocketAddress(LOOPBACK, 0), endpoint -> {});
        detours.add(new Protocol.Location(server.host(), listener.address().getPort(), ""));
        return listener;
    }

    private static CompletableFuture<Void> sendPart(Endpoint to, int block, int offset, int length,
                                                    int size) {
        return to.send(Protocol.PART, new Protocol.Part(block, offset, size).encode(),
                       direct(Arrays.copyOfRange(BYTES, offset, offset + length)));
    }

    private static final class Downloads implements DownloadFileManager {
        final List<File> made = Collections.synchronizedList(new ArrayList<>());

        @Override
        public DownloadFile createTempFile(TransportConf conf) {
            made.add(new File("download" + System.nanoTime()));
            return new SimpleDownloadFile(made.get(made.size() - 1), conf);
        }

        @Override
        public boolean registerTempFileToClean(DownloadFile file) {
            return true;
        }
    }

    void testBlocksOfEverySize() throws Exception {
        fetch(RIGHT, "5+0", "7+1", "4097+50000", "2+1048575", "1+1048576", "3+" + Protocol.PART_MAX,
              "9+" + (Protocol.PART_MAX + 1), WHOLE);
        same(8L, fetcher.blocksFetched.getCount());
    }

    void testLongBlocksAreReadFromTheirFilesOverShm() throws Exception {
        fetch(RIGHT, WHOLE);
        Process dump = new ProcessBuilder(System.getenv("WEFT"), "vfs", "dump",
                                          Long.toString(ProcessHandle.current().pid()))
                           .start();
        same(System.getenv("UCX_TLS").equals("shm"),
             new String(dump.getInputStream().readAllBytes())
                 .matches("(?s).*bytes_from_files: [1-9].*"));
    }

    void testThousandsOfBlocks() throws Exception {
        fetch(RIGHT, IntStream.range(0, 3000)
                         .mapToObj(i -> i + "+" + (1 + i % 700))
                         .toArray(String[] ::new));
    }

    void testFetchToDiskHoldsOnePart() throws Exception {
        Downloads downloads = new Downloads();
        List<String> blocks = List.of(WHOLE, "11+100", "13+5000000");
        start(downloads, blocks);
        eventually("all have come", () -> {
            check(pool.bytesInUse() < 2 * Protocol.PART_MAX, pool.bytesInUse() + " bytes in use");
            return outcomes.size() == blocks.size();
        });
        expect(RIGHT, blocks);
        same(blocks.size(), downloads.made.size());
    }

    void testServerWaitsForSlowReader() throws Exception {
        BlockingQueue<Message> parts = new LinkedBlockingQueue<>();
        reader.handle(Protocol.PART, parts::add);
        Endpoint endpoint = reader.connect(server.resolve());
        endpoint.send(Protocol.REQUEST, new Protocol.Request(0, server.secret()).encode(),
                      direct(WHOLE.getBytes()));
        eventually("a window is offered",
                   () -> parts.size() >= BlockServer.WINDOW / Protocol.PART_MAX);
        Thread.sleep(200);
        same(BlockServer.WINDOW / Protocol.PART_MAX, parts.size());
        endpoint.abort(new IOException());
    }

    void testRefusedBlocksGoToNetty() throws Exception {
        String pastTheEnd = "200+" + BYTES.length;
        start(null, List.of("missing", "0+9", pastTheEnd, BYTES.length + "+1"));
        expect(NETTY, List.of("missing", pastTheEnd, BYTES.length + "+1"));
        expect(RIGHT, List.of("0+9"));
    }

    void testOtherApplicationsGetNothing() throws Exception {
        detours.add(new Protocol.Location(server.host(), server.port(), "another secret"));
        fetch(NETTY, "0+9");
        same(0L, fetcher.bytesFetched.getCount());
    }

    void testExecutorWithoutWeftGoesToNetty() throws Exception {
        fetch(RIGHT, "0+1");
        fetcher.start(new Fetch("", 0, "unknown", List.of("0+2"), this, null, 0));
        expect(NETTY, List.of("0+2"));
    }

    void testDeadExecutorGoesToNetty() throws Exception {
        fetch(RIGHT, "0+1");
        start(null, List.of("stuck", "0+2"));
        holder.close();
        expect(NETTY, List.of("stuck", "0+2"));
    }

    void testClosedServerUnmapsWhatItHadLoaded() throws Exception {
        start(null, List.of("1+2000000", "stuck"));
        get(stuck);
        holder.close();
        expect(NETTY, List.of("1+2000000", "stuck"));
    }

    void testOnlyShuffleBlocksAreServed() {
        for (String name : List.of("rdd_1_2", "broadcast_3", "shuffle_1_2_0.index"))
            fails(IOException.class, "not a shuffle block",
                  () -> new ShuffleIndex(null, null).find(name));
    }

    void testAnotherResolverIsAsked() throws Exception {
        Object resolver = Proxy.newProxyInstance(
            getClass().getClassLoader(), new Class<?>[] {ShuffleBlockResolver.class},
            (self, method, arguments) -> new FileSegmentManagedBuffer(null, FILE.toFile(), 3, 4));
        same(parse("3+4"),
             new ShuffleIndex(() -> (ShuffleBlockResolver)resolver, files).find("shuffle_1_2_3"));
    }

    private static byte firstByte(FileCache cache, Path path) throws IOException {
        ByteBuffer first = ByteBuffer.allocateDirect(1);
        try (OpenFile file = cache.open(path)) {
            file.read(0, first);
        }
        return first.get();
    }

    void testKeptFilesAreNeverStale() throws Exception {
        BlockingQueue<Runnable> sweeps = new LinkedBlockingQueue<>();
        FileCache cache = new FileCache(sweeps::add);
        Path path = Files.write(Path.of("kept.data"), new byte[] {1});
        same((byte)1, firstByte(cache, path));
        Files.move(Files.write(Path.of("new.data"), new byte[] {2}), path,
                   StandardCopyOption.ATOMIC_MOVE);
        same((byte)2, firstByte(cache, path));
        Files.delete(path);
        fails(IOException.class, "No such file", () -> cache.open(path));
        same(1, countOpen("kept.data"));
        next(sweeps).run();
        same(0, countOpen("kept.data"));
    }

    void testFewFilesAreKept() throws Exception {
        BlockingQueue<Runnable> sweeps = new LinkedBlockingQueue<>();
        FileCache cache = new FileCache(sweeps::add);
        for (int i = 0; i < 2 * FileCache.FILES_MAX; i++)
            same((byte)i,
                 firstByte(cache, Files.write(Path.of("many." + i), new byte[] {(byte)i})));
        same(FileCache.FILES_MAX, countOpen("many."));
        try (OpenFile inUse = cache.open(Path.of("many.0"))) {
            same(FileCache.FILES_MAX, countOpen("many."));
            next(sweeps).run();
            same(1, countOpen("many."));
        }
        same(0, countOpen("many.") + sweeps.size());
    }

    void testOnlyMissingBlocksAreRetried() throws Exception {
        mock(to
             -> sendPart(to, 0, 0, 10, 10)
                    .thenCompose(done -> sendPart(to, 1, 0, 1 << 20, 2 << 20))
                    .thenRun(to::close));
        fetch(RIGHT, "0+10", "0+" + (2 << 20), "0+30");
        same(2L, fetcher.blocksRetried.getCount());
    }

    void testBrokenDownloadIsDeleted() throws Exception {
        Downloads downloads = new Downloads();
        mock(to -> sendPart(to, 0, 0, 1 << 20, 2 << 20).thenRun(to::close));
        start(downloads, List.of("0+" + (2 << 20)));
        expect(RIGHT, List.of("0+" + (2 << 20)));
        eventually("the first file is gone", () -> !downloads.made.get(0).exists());
    }

    void testMisplacedPartsFailAfterTheRetries() throws Exception {
        mock(to -> sendPart(to, 0, 5, 5, 10));
        mock(to -> sendPart(to, 0, 0, 11, 10));
        mock(to -> sendPart(to, 0, 0, 0, -1));
        mock(to -> sendPart(to, 0, 0, 6, 10).thenRun(() -> sendPart(to, 0, 0, 6, 10)));
        fetch("out of place", "0+10");
    }

    void testSilenceFailsAfterTheRetries() throws Exception {
        timeout = "1s";
        fetch("silent for 1000 ms", "stuck", "0+1");
        same(6L, fetcher.blocksRetried.getCount());
    }

    void testPoolNeverOverlapsAndMendsItself() throws Exception {
        BufferPool small = new BufferPool(1 << 16);
        List<BufferPool.Lease> held = new ArrayList<>();
        Random random = new Random(1);
        for (int i = 0; i < 3000; i++) {
            int length = random.nextInt(9000);
            held.add(small.lease(length));
            held.get(held.size() - 1).buffer().put(0, randomBytes(length));
            while (held.size() > (i < 2999 ? random.nextInt(40) : 0))
                try (BufferPool.Lease lease = held.remove(random.nextInt(held.size()))) {
                    same(ByteBuffer.wrap(randomBytes(lease.buffer().capacity())), lease.buffer());
                }
        }
        // Only the region, and not a new mapping, has old contents.
        check(!small.lease(65000).buffer().equals(ByteBuffer.allocate(65000)),
              "the region is in pieces");
    }

    void testReleasedBlockCannotBeRead() throws Exception {
        ManagedBuffer block = new BlockBuffer(pool.lease(10)).retain();
        InputStream stream = block.createInputStream();
        block.release();
        check(stream.read() >= 0, "it ended early");
        block.release();
        fails(IOException.class, "released", stream::read);
        fails(IOException.class, "released", stream::readAllBytes);
    }

    void testBlockReadsTheSameInAnySteps() throws Exception {
        byte[] expected = Arrays.copyOf(BYTES, 100_003), read = new byte[expected.length];
        BufferPool.Lease lease = pool.lease(expected.length);
        lease.buffer().put(0, expected);
        ManagedBuffer block = new BlockBuffer(lease);
        InputStream stream = block.createInputStream();
        Random random = new Random(1);
        for (int done = 0; done < read.length;) {
            read[done++] = (byte)stream.read();
            done += stream.read(read, done, Math.min(random.nextInt(9000), read.length - done));
        }
        check(Arrays.equals(expected, read), "the bytes differ");
        same(-1, stream.read());
        same(-1, stream.read(read));
        block.release();
    }

    void testObstaclesAreNamed() {
        String version = org.apache.spark.package$.MODULE$.SPARK_VERSION();
        check(OnDriver.findObstacle(new SparkConf(false), version).isEmpty(),
              "an obstacle by default");
        check(OnDriver.findObstacle(new SparkConf(false), "5.0.0").orElseThrow().contains("5.0.0"),
              "version");
        for (String name : List.of("spark.authenticate", "spark.network.crypto.enabled",
                                   "spark.ssl.rpc.enabled", "spark.shuffle.service.enabled"))
            check(OnDriver.findObstacle(new SparkConf(false).set(name, " True "), version)
                      .orElseThrow()
                      .contains(name),
                  name);
    }

    void testClientPassesOnEveryMethod() throws Exception {
        for (var method : BlockStoreClient.class.getMethods())
            if (method.getDeclaringClass() != Object.class)
                WeftClient.class.getDeclaredMethod(method.getName(), method.getParameterTypes());
    }
}
