package org.weft.spark;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.network.shuffle.DownloadFile;
import org.apache.spark.network.shuffle.DownloadFileManager;
import org.apache.spark.network.shuffle.DownloadFileWritableChannel;
import org.apache.spark.network.util.JavaUtils;
import org.apache.spark.network.util.TransportConf;
import org.weft.ucp.Message;

/** Where one block's parts go. Each sink is finished or abandoned, after its parts have ended. */
interface Sink {
    /** Takes the next part, and answers for its being received or discarded. */
    CompletableFuture<?> take(Message part, long offset);

    /** The caller gets one reference. */
    ManagedBuffer finish() throws IOException;

    void abandon();

    final class InMemory implements Sink {
        private final BufferPool.Lease lease;

        InMemory(BufferPool pool, long size) throws IOException {
            if (size > Integer.MAX_VALUE)
                throw new IOException("a block of " + size + " bytes must be fetched to disk");
            lease = pool.lease((int)size);
        }

        @Override
        public CompletableFuture<?> take(Message part, long offset) {
            return part.receive(lease.buffer().slice((int)offset, (int)part.length()));
        }

        @Override
        public ManagedBuffer finish() {
            return new BlockBuffer(lease);
        }

        @Override
        public void abandon() {
            lease.close();
        }
    }

    /** Writes one peer's parts one at a time. The others wait at the peer, and take no memory. */
    final class Spooler {
        private final BufferPool pool;
        private final Executor disk;
        private CompletableFuture<?> last = CompletableFuture.completedFuture(null);

        Spooler(BufferPool pool, Executor disk) {
            this.pool = pool;
            this.disk = disk;
        }

        CompletableFuture<?> write(Message part, DownloadFileWritableChannel channel) {
            last = last.handle((done, failure) -> part).thenCompose(next -> copy(next, channel));
            return last;
        }

        private CompletableFuture<?> copy(Message part, DownloadFileWritableChannel channel) {
            try {
                BufferPool.Lease lease = pool.lease((int)part.length());
                return part.receive(lease.buffer())
                    .thenRunAsync(() -> writeAll(lease.buffer(), channel), disk)
                    .whenComplete((done, failure) -> lease.close());
            } catch (IOException e) {
                part.discard();
                return CompletableFuture.failedFuture(e);
            }
        }

        private static void writeAll(ByteBuffer bytes, DownloadFileWritableChannel channel) {
            try {
                while (bytes.hasRemaining())
                    channel.write(bytes);
            } catch (IOException e) {
                throw new UncheckedIOException(e);
            }
        }
    }

    final class OnDisk implements Sink {
        private final Spooler spooler;
        private final DownloadFileManager files;
        private final DownloadFile file;
        private final DownloadFileWritableChannel channel;

        OnDisk(Spooler spooler, DownloadFileManager files, TransportConf conf) throws IOException {
            this.spooler = spooler;
            this.files = files;
            file = files.createTempFile(conf);
            channel = file.openForWriting();
        }

        @Override
        public CompletableFuture<?> take(Message part, long offset) {
            return spooler.write(part, channel);
        }

        @Override
        public ManagedBuffer finish() throws IOException {
            ManagedBuffer block = channel.closeAndRead();
            // Refused if the task has ended, and then nobody reads it.
            if (!files.registerTempFileToClean(file))
                file.delete();
            return block;
        }

        @Override
        public void abandon() {
            JavaUtils.closeQuietly(channel);
            file.delete();
        }
    }
}
