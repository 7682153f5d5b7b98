package org.weft.test;

import java.io.File;
import java.io.IOException;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.util.Arrays;
import java.util.Comparator;
import java.util.Objects;
import java.util.Random;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;

/** Runs a class's test methods, each on a new instance. */
public final class Checks {
    public interface Action {
        void run() throws Exception;
    }

    private static final int PATIENCE_SECONDS = 60;

    public static void runAll(Callable<AutoCloseable> fixture, Class<?> type) throws Exception {
        Method[] methods = type.getDeclaredMethods();
        int failures = 0;
        Arrays.sort(methods, Comparator.comparing(Method::getName));
        for (Method method : methods) {
            if (!method.getName().startsWith("test"))
                continue;
            try (AutoCloseable instance = fixture.call()) {
                method.setAccessible(true);
                method.invoke(instance);
                System.out.println("passed " + method.getName());
            } catch (InvocationTargetException e) {
                System.out.println("FAILED " + method.getName());
                e.getCause().printStackTrace(System.out);
                failures++;
            }
        }
        System.exit(failures == 0 ? 0 : 1);
    }

    public static void check(boolean condition, Object explanation) {
        if (!condition)
            throw new AssertionError(explanation);
    }

    public static void same(Object expected, Object actual) {
        check(Objects.equals(expected, actual), "expected " + expected + ", got " + actual);
    }

    public static void fails(Class<?> type, String text, Action action) {
        try {
            action.run();
        } catch (Exception e) {
            Throwable cause = e instanceof ExecutionException ? e.getCause() : e;
            check(type.isInstance(cause) && cause.toString().contains(text), cause);
            return;
        }
        throw new AssertionError("expected " + type.getName());
    }

    public static <T> T get(Future<T> result) throws Exception {
        return result.get(PATIENCE_SECONDS, TimeUnit.SECONDS);
    }

    public static <T> T next(BlockingQueue<T> queue) throws InterruptedException {
        return Objects.requireNonNull(queue.poll(PATIENCE_SECONDS, TimeUnit.SECONDS),
                                      "nothing came");
    }

    public static void eventually(String what, Callable<Boolean> condition) throws Exception {
        for (int i = 0; !condition.call(); i++) {
            check(i < PATIENCE_SECONDS * 100, "never true: " + what);
            Thread.sleep(10);
        }
    }

    public static int countOpen(String name) {
        int count = 0;
        for (File descriptor : new File("/proc/self/fd").listFiles())
            try {
                if (Files.readSymbolicLink(descriptor.toPath()).toString().contains(name))
                    count++;
            } catch (IOException closedMeanwhile) {
            }
        return count;
    }

    public static byte[] randomBytes(int length) {
        byte[] bytes = new byte[length];
        new Random(length).nextBytes(bytes);
        return bytes;
    }

    public static ByteBuffer direct(byte[] bytes) {
        return ByteBuffer.allocateDirect(bytes.length).put(0, bytes);
    }
}
