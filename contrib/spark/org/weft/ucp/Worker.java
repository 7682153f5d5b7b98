package org.weft.ucp;

import java.io.IOException;
import java.net.Inet6Address;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.net.UnknownHostException;
import java.nio.ByteBuffer;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.Executor;
import java.util.concurrent.RejectedExecutionException;
import java.util.function.Consumer;
import java.util.stream.Stream;

/**
 * A UCP worker with a thread of its own, which sleeps when there is nothing to do.
 *
 * <p>Any thread may call any method in this package. Handlers, and whatever is chained to a result,
 * run on the worker's thread and must not wait there.
 */
public final class Worker implements Executor, AutoCloseable {
    /** Something to do on the worker's thread, with the native worker. */
    private interface Call<T> {
        T run(long ucp) throws IOException;
    }

    /** Starts one of the operations of {@link Native}. */
    interface Start {
        long run(long ucp) throws IOException;
    }

    /** Holds the buffer so that the collector cannot free it while the library uses it. */
    private record Operation(CompletableFuture<Void> result, ByteBuffer buffer) {}

    private static final int ADDRESS_MAX = 1 << 16;

    private final Thread thread;

    // Guarded by `tasks`.
    private final ArrayDeque<Runnable> tasks = new ArrayDeque<>();
    private boolean closing;
    private boolean needsSignal;

    // Only the worker's thread changes these.
    private final Map<Long, Operation> operations = new HashMap<>();
    private final Map<Long, Endpoint> endpoints = new HashMap<>();
    private final Map<Long, Listener> listeners = new HashMap<>();
    private final Map<Integer, Consumer<Message>> handlers = new HashMap<>();
    private final List<Long> handlerPorts = new ArrayList<>();
    private long ucp;

    public Worker() throws IOException {
        this(Map.of());
    }

    /** The settings, such as {@code TLS} or {@code NET_DEVICES}, override the environment's. */
    public Worker(Map<String, String> settings) throws IOException {
        String[] list = settings.entrySet()
                            .stream()
                            .flatMap(setting -> Stream.of(setting.getKey(), setting.getValue()))
                            .toArray(String[] ::new);
        CompletableFuture<Void> opened = new CompletableFuture<>();
        thread = new Thread(() -> run(list, opened), "weft-worker");
        thread.setDaemon(true);
        thread.start();
        await(opened);
    }

    /** What a peer needs for {@link #connect(byte[])}. It holds the secret that admits them. */
    public byte[] address() throws IOException {
        return call(Native::address);
    }

    /** Does not wait for the peer. If it cannot be reached, the endpoint ends. */
    public Endpoint connect(byte[] address) throws IOException {
        // The library takes the length from the address itself, so a cut one must not end early.
        ByteBuffer padded = ByteBuffer.allocateDirect(ADDRESS_MAX).put(address);
        return call(ucp -> adopt(Native.connectToWorker(ucp, padded)));
    }

    /** Connects to a listener, likewise without waiting. */
    public Endpoint connect(InetSocketAddress address) throws IOException {
        InetAddress ip = ipOf(address);
        return call(ucp
                    -> adopt(Native.connectToListener(ucp, ip.getAddress(), scopeOf(ip),
                                                      address.getPort())));
    }

    /** Hands each client to {@code handler}. Port 0 takes a free one. */
    public Listener listen(InetSocketAddress address, Consumer<Endpoint> handler)
        throws IOException {
        InetAddress ip = ipOf(address);
        return call(ucp -> {
            long port = Native.listen(ucp, ip.getAddress(), scopeOf(ip), address.getPort());
            InetSocketAddress bound = new InetSocketAddress(ip, Native.portNumber(port));
            Listener listener = new Listener(this, port, bound, handler);
            listeners.put(port, listener);
            return listener;
        });
    }

    /** Sets the handler of the messages with this id, from 0 to 65535. */
    public void handle(int id, Consumer<Message> handler) throws IOException {
        call(ucp -> {
            if (!handlers.containsKey(id))
                handlerPorts.add(Native.handle(ucp, id));
            return handlers.put(id, handler);
        });
    }

    /** Runs a task on the worker's thread, after those given before. */
    @Override
    public void execute(Runnable task) {
        if (!offer(task))
            throw new RejectedExecutionException(closed());
    }

    /** Ends the endpoints and fails what is under way. Waits, except on the worker's own thread. */
    @Override
    public void close() {
        synchronized (tasks) {
            offer(() -> {});
            closing = true;
        }
        try {
            if (Thread.currentThread() != thread)
                thread.join();
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
        }
    }

    // For the rest of the package

    static ByteBuffer directSlice(ByteBuffer buffer) {
        if (!buffer.isDirect())
            throw new IllegalArgumentException("the buffer must be direct");
        return buffer.slice();
    }

    CompletableFuture<Void> start(ByteBuffer buffer, Start start) {
        CompletableFuture<Void> result = new CompletableFuture<>();
        onThread(result, ucp -> {
            long request = start.run(ucp);
            if (request > 0)
                operations.put(request, new Operation(result, buffer));
            else
                complete(result, (int)request);
            return null;
        });
        return result;
    }

    void forget(long endpoint) {
        endpoints.remove(endpoint);
    }

    void stopListening(long port, Listener listener) {
        start(null, ucp -> {
            if (listeners.remove(port, listener))
                Native.closePort(port);
            return 0;
        }).exceptionally(alreadyClosed -> null).join();
    }

    // Getting to the worker's thread

    private boolean offer(Runnable task) {
        synchronized (tasks) {
            if (closing)
                return false;
            tasks.add(task);
            if (needsSignal && Thread.currentThread() != thread) {
                needsSignal = false;
                Native.signal(ucp);
            }
            return true;
        }
    }

    /** If the call fails or cannot be made, so does {@code result}. */
    private void onThread(CompletableFuture<?> result, Call<?> call) {
        Runnable task = () -> {
            try {
                if (ucp == 0)
                    throw closed();
                call.run(ucp);
            } catch (IOException | RuntimeException e) {
                result.completeExceptionally(e);
            }
        };
        if (Thread.currentThread() == thread)
            task.run();
        else if (!offer(task))
            result.completeExceptionally(closed());
    }

    private <T> T call(Call<T> call) throws IOException {
        CompletableFuture<T> result = new CompletableFuture<>();
        onThread(result, ucp -> {
            if (isClosing())
                throw closed();
            return result.complete(call.run(ucp));
        });
        return await(result);
    }

    private static <T> T await(CompletableFuture<T> result) throws IOException {
        try {
            return result.join();
        } catch (CompletionException e) {
            throw new IOException(e.getCause().getMessage(), e.getCause());
        }
    }

    // The worker's thread

    private void run(String[] settings, CompletableFuture<Void> opened) {
        try {
            ucp = Native.open(this, settings);
        } catch (IOException | RuntimeException | LinkageError e) {
            opened.completeExceptionally(e);
            return;
        }
        opened.complete(null);
        try {
            while (!isClosing())
                Native.progress(ucp, runTasks());
        } catch (IOException e) {
            report(e);
        } finally {
            shutDown();
        }
    }

    private boolean isClosing() {
        synchronized (tasks) {
            return closing;
        }
    }

    /** Runs those that are due now, so that polling has its turn. Says whether that was all. */
    private boolean runTasks() {
        Runnable[] due;
        synchronized (tasks) {
            due = tasks.toArray(Runnable[] ::new);
            tasks.clear();
            needsSignal = false;
        }
        for (Runnable task : due)
            guard(task);
        synchronized (tasks) {
            needsSignal = tasks.isEmpty() && !closing;
            return needsSignal;
        }
    }

    private void shutDown() {
        close();
        runTasks();
        listeners.keySet().forEach(Native::closePort);
        listeners.clear();
        List.copyOf(endpoints.values()).forEach(endpoint -> endpoint.abort(closed()));
        long last = ucp;
        ucp = 0;
        Native.close(last);
        handlerPorts.forEach(Native::closePort);
        operations.values().forEach(operation -> operation.result.completeExceptionally(closed()));
        operations.clear();
    }

    private Endpoint adopt(long handle) {
        Endpoint endpoint = new Endpoint(this, handle);
        endpoints.put(handle, endpoint);
        return endpoint;
    }

    private boolean guard(Runnable usersCode) {
        try {
            usersCode.run();
            return true;
        } catch (RuntimeException | Error e) {
            report(e);
            return false;
        }
    }

    private void report(Throwable problem) {
        thread.getUncaughtExceptionHandler().uncaughtException(thread, problem);
    }

    // Called from C

    private void onCompletion(long request, int status) {
        complete(operations.remove(request).result, status);
    }

    private void onMessage(int id, byte[] header, long data, long length, long sender) {
        Message message = new Message(this, header, data, length, endpoints.get(sender));
        if (!guard(() -> handlers.get(id).accept(message)))
            message.discard();
    }

    private void onClient(long port, long client) {
        try {
            Endpoint endpoint = adopt(Native.accept(ucp, client));
            if (!guard(() -> listeners.get(port).handler.accept(endpoint)))
                endpoint.abort(new IOException("the listener's handler failed"));
        } catch (IOException e) {
            // The library has logged why, and the client's endpoint ends.
        }
    }

    private void onFailure(long endpoint, int status) {
        endpoints.get(endpoint).abort(new IOException(Native.describe(status)));
    }

    private static void complete(CompletableFuture<Void> result, int status) {
        if (status == 0)
            result.complete(null);
        else
            result.completeExceptionally(new IOException(Native.describe(status)));
    }

    private static IOException closed() {
        return new IOException("the worker is closed");
    }

    private static InetAddress ipOf(InetSocketAddress address) throws UnknownHostException {
        if (address.isUnresolved())
            throw new UnknownHostException(address.getHostString());
        return address.getAddress();
    }

    private static int scopeOf(InetAddress ip) {
        return ip instanceof Inet6Address v6 ? v6.getScopeId() : 0;
    }
}
