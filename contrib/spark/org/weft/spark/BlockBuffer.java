package org.weft.spark;

import io.netty.buffer.Unpooled;
import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.weft.ucp.Prefetcher;

/** A fetched block, which Spark reads where it landed. It starts with one reference. */
final class BlockBuffer extends ManagedBuffer {
    private final BufferPool.Lease lease;
    private int references = 1;

    BlockBuffer(BufferPool.Lease lease) {
        this.lease = lease;
    }

    @Override
    public long size() {
        return lease.buffer().capacity();
    }

    /** A copy, since nothing would stop a view from outliving the lease. */
    @Override
    public synchronized ByteBuffer nioByteBuffer() throws IOException {
        checkHeld();
        return ByteBuffer.allocate((int)size()).put(lease.buffer().duplicate()).flip();
    }

    @Override
    public InputStream createInputStream() {
        return new Reader();
    }

    @Override
    public synchronized ManagedBuffer retain() {
        if (references == 0)
            throw new IllegalStateException("the block was released");
        references++;
        return this;
    }

    @Override
    public synchronized ManagedBuffer release() {
        if (references > 0 && --references == 0)
            lease.close();
        return this;
    }

    @Override
    public Object convertToNetty() throws IOException {
        return Unpooled.wrappedBuffer(nioByteBuffer());
    }

    @Override
    public Object convertToNettyForSsl() throws IOException {
        return convertToNetty();
    }

    /** A task that ends releases its blocks, though another of its threads may still be reading. */
    private void checkHeld() throws IOException {
        if (references == 0)
            throw new IOException("the block was released");
    }

    private final class Reader extends InputStream {
        private final ByteBuffer bytes = lease.buffer().duplicate();
        private final Prefetcher prefetcher = new Prefetcher(bytes);

        @Override
        public int read() throws IOException {
            synchronized (BlockBuffer.this) {
                if (!bytes.hasRemaining())
                    return -1;
                checkHeld();
                return Byte.toUnsignedInt(bytes.get());
            }
        }

        @Override
        public int read(byte[] target, int offset, int length) throws IOException {
            int count = Math.min(length, bytes.remaining());
            if (count == 0)
                return length == 0 ? 0 : -1;
            synchronized (BlockBuffer.this) {
                checkHeld();
                bytes.get(target, offset, count);
            }
            prefetcher.advance();
            return count;
        }

        @Override
        public int available() {
            return bytes.remaining();
        }
    }
}
