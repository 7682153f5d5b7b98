package org.weft.spark;

import com.codahale.metrics.Gauge;
import com.codahale.metrics.MetricRegistry;
import java.io.File;
import java.io.IOException;
import java.lang.reflect.Field;
import java.net.InetAddress;
import java.net.NetworkInterface;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.TimeUnit;
import java.util.stream.Stream;
import org.apache.spark.SparkConf;
import org.apache.spark.SparkEnv;
import org.apache.spark.api.plugin.ExecutorPlugin;
import org.apache.spark.api.plugin.PluginContext;
import org.apache.spark.network.netty.NettyBlockTransferService;
import org.apache.spark.network.netty.SparkTransportConf;
import org.apache.spark.network.shuffle.BlockStoreClient;
import org.apache.spark.network.util.TransportConf;
import org.apache.spark.storage.BlockManager;
import org.apache.spark.util.ThreadUtils;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import org.weft.ucp.Worker;
import scala.Option;

/** Starts an executor's server and fetcher, and puts the fetcher in the way of Spark's reader. */
final class OnExecutor implements ExecutorPlugin {
    private static final Logger LOG = LoggerFactory.getLogger(WeftPlugin.class);
    /** Address space, of which only what was recently needed is memory. */
    private static final int POOL_BYTES = 1 << 30;
    private static final int DISK_THREADS = 8;
    private static final int WAITING_THREADS = 64;
    private static final int IDLE_THREAD_SECONDS = 60;
    private static final int OPEN_FILE_MILLISECONDS = 250;

    private PluginContext context;
    private Worker worker;

    @Override
    public void init(PluginContext context, Map<String, String> fromDriver) {
        if (!fromDriver.containsKey(OnDriver.GO))
            return;
        this.context = context;
        try {
            start(SparkEnv.get().blockManager());
        } catch (ReflectiveOperationException | LinkageError e) {
            giveUp("the internals of this Spark differ: " + e);
        } catch (Exception e) {
            giveUp("cannot start Weft: " + e.getMessage());
        }
    }

    @Override
    public void shutdown() {
        if (worker != null)
            worker.close();
    }

    private void giveUp(String reason) {
        shutdown();
        LOG.warn("Shuffle stays on Netty: {}", reason);
        try {
            ask(OnDriver.COMPLAIN, context.executorID(), reason);
        } catch (Exception e) {
            LOG.debug("Cannot tell the driver", e);
        }
    }

    private void start(BlockManager blocks) throws Exception {
        Field client = BlockManager.class.getDeclaredField("blockStoreClient");
        client.setAccessible(true);
        if (!(blocks.blockStoreClient() instanceof NettyBlockTransferService netty))
            throw new IOException("the shuffle client is a " +
                                  blocks.blockStoreClient().getClass().getName());
        Field bindAddress = NettyBlockTransferService.class.getDeclaredField("bindAddress");
        bindAddress.setAccessible(true);
        InetAddress address = InetAddress.getByName((String)bindAddress.get(netty));

        worker = new Worker(devicesFor(address));
        BufferPool pool = new BufferPool(POOL_BYTES);
        Executor disk =
            ThreadUtils.newDaemonCachedThreadPool("weft-disk", DISK_THREADS, IDLE_THREAD_SECONDS);
        FileCache files = new FileCache(
            CompletableFuture.delayedExecutor(OPEN_FILE_MILLISECONDS, TimeUnit.MILLISECONDS, disk));
        ShuffleIndex index =
            new ShuffleIndex(() -> SparkEnv.get().shuffleManager().shuffleBlockResolver(), files);
        BlockServer server = new BlockServer(worker, address, pool, disk, files, index);
        BlockFetcher fetcher = new BlockFetcher(
            worker, pool, disk,
            ThreadUtils.newDaemonCachedThreadPool("weft-wait", WAITING_THREADS,
                                                  IDLE_THREAD_SECONDS),
            shuffleConf(context.conf()), this::locate, fetch -> fetchWith(netty, fetch));
        publishMetrics(context.metricRegistry(), fetcher, pool);
        ask(OnDriver.REGISTER, context.executorID(), server.location(netty.hostName()).encode());
        client.set(blocks, new WeftClient(netty, fetcher));
    }

    static TransportConf shuffleConf(SparkConf conf) {
        return SparkTransportConf.fromSparkConf(conf, "shuffle", 0, Option.empty(), Option.empty());
    }

    /** Unless told otherwise, Weft opens no IP interface but the one that Spark is bound to. */
    private static Map<String, String> devicesFor(InetAddress address) throws IOException {
        if (address.isAnyLocalAddress() ||
            !System.getenv().getOrDefault("UCX_NET_DEVICES", "").isBlank())
            return Map.of();
        NetworkInterface own = NetworkInterface.getByInetAddress(
            address.isLoopbackAddress() ? InetAddress.getLoopbackAddress() : address);
        String[] adapters = new File("/sys/class/infiniband").list();
        List<String> devices = new ArrayList<>(adapters == null ? List.of() : List.of(adapters));
        devices.add((own.isVirtual() ? own.getParent() : own).getName());
        return Map.of("NET_DEVICES", String.join(",", devices));
    }

    private static void fetchWith(BlockStoreClient netty, Fetch fetch) {
        netty.fetchBlocks(fetch.host(), fetch.port(), fetch.executor(),
                          fetch.blocks().toArray(String[] ::new), fetch.listener(), fetch.files());
    }

    private static void publishMetrics(MetricRegistry registry, BlockFetcher fetcher,
                                       BufferPool pool) {
        registry.register("bytesFetched", fetcher.bytesFetched);
        registry.register("blocksFetched", fetcher.blocksFetched);
        registry.register("blocksRetried", fetcher.blocksRetried);
        registry.register("blocksLeftToNetty", fetcher.blocksLeftToNetty);
        registry.register("bytesInUse", (Gauge<Long>)pool::bytesInUse);
    }

    private Protocol.Location locate(String executor) throws Exception {
        String[] words = ask(OnDriver.LOCATE, executor);
        return words.length == 0 ? null : Protocol.Location.decode(words);
    }

    private String[] ask(String verb, String subject, String... more) throws Exception {
        return (String[])context.ask(
            Stream.concat(Stream.of(verb, subject), Stream.of(more)).toArray(String[] ::new));
    }
}
