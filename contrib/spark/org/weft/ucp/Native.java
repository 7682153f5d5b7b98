package org.weft.ucp;

import java.io.IOException;
import java.net.URISyntaxException;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ResourceBundle;

/** The functions of libweft-java.so. They trust their arguments. */
final class Native {
    static final int HEADER_MAX = 1024;

    private static final String LIBRARY = "libweft-java.so";

    static {
        System.load(find().toString());
    }

    private Native() {}

    /**
     * Looks in the tree that holds this jar, which may have been moved, and then where it was to be
     * installed, since Spark copies jars about.
     */
    private static Path find() {
        ResourceBundle build = ResourceBundle.getBundle("org.weft.build");
        Path installed = Path.of(build.getString("modules"), LIBRARY);
        try {
            Path jar =
                Path.of(Native.class.getProtectionDomain().getCodeSource().getLocation().toURI());
            Path nearby = jar.toRealPath().resolveSibling("../../lib/weft/" + LIBRARY);
            return Files.exists(nearby) ? nearby : installed;
        } catch (IOException | URISyntaxException e) {
            return installed;
        }
    }

    static native String describe(int status);

    static native long open(Worker owner, String[] namesAndValues) throws IOException;
    static native void close(long worker);
    static native byte[] address(long worker) throws IOException;
    static native void progress(long worker, boolean maySleep) throws IOException;
    static native void signal(long worker);

    static native long connectToWorker(long worker, ByteBuffer address) throws IOException;
    static native long connectToListener(long worker, byte[] ip, int scope, int port)
        throws IOException;
    static native long accept(long worker, long client) throws IOException;

    // A port is where things arrive: a listener, or a message id.
    static native long listen(long worker, byte[] ip, int scope, int port) throws IOException;
    static native long handle(long worker, int id) throws IOException;
    static native int portNumber(long port) throws IOException;
    static native void closePort(long port);

    // These give 0 if done, a negative status, or a request for Worker.onCompletion to report.
    static native long disconnect(long worker, long endpoint, boolean force);
    static native long send(long worker, long endpoint, int id, byte[] header, ByteBuffer data,
                            int descriptor, long offset);
    static native long receive(long worker, long data, ByteBuffer target);

    static native void discard(long worker, long data);

    static native ByteBuffer allocate(int length) throws IOException;
    static native long addressOf(ByteBuffer buffer);
    static native void prefetch(long address, int length);
    static native void forget(long address, long length);
    static native void unmap(long address, long length);

    static native int openFile(byte[] path) throws IOException;
    static native void closeFile(int descriptor);
    /** Negative if the file has no name any more. */
    static native long linkedSize(int descriptor);
    static native void read(int descriptor, long offset, ByteBuffer target) throws IOException;
    static native long map(int descriptor, long size) throws IOException;
    static native ByteBuffer load(long address, int length) throws IOException;
}
