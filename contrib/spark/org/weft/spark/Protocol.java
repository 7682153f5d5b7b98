package org.weft.spark;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import org.weft.ucp.Endpoint;

/**
 * What executors say to each other. The reader numbers the blocks that it asks for. Each is
 * answered by its parts, in order, or at any point by a refusal.
 */
final class Protocol {
    /** Header: a {@link Request}. Data: block names, one to a line. */
    static final int REQUEST = 0;
    /** Header: a {@link Part}. Data: its bytes. */
    static final int PART = 1;
    /** Header: a {@link Refusal}. */
    static final int REFUSAL = 2;

    static final int PART_MAX = 4 << 20;
    static final int BLOCKS_PER_REQUEST = 512;
    static final int REQUEST_MAX = BLOCKS_PER_REQUEST * 128;

    private Protocol() {}

    /** Where an executor serves blocks, and the secret that it tells only its own driver. */
    record Location(String host, int port, String secret) {
        InetSocketAddress resolve() {
            return new InetSocketAddress(host, port);
        }

        /** Spark's RPC may not see our classes, so this travels as strings. */
        String[] encode() {
            return new String[] {host, Integer.toString(port), secret};
        }

        static Location decode(String[] words) {
            return new Location(words[0], Integer.parseInt(words[1]), words[2]);
        }
    }

    record Request(long firstBlock, String secret) {
        byte[] encode() {
            return numberAndText(firstBlock, secret);
        }

        static Request decode(byte[] header) {
            return new Request(ByteBuffer.wrap(header).getLong(), textOf(header));
        }
    }

    record Part(long block, long offset, long blockSize) {
        byte[] encode() {
            return ByteBuffer.allocate(3 * Long.BYTES)
                .putLong(block)
                .putLong(offset)
                .putLong(blockSize)
                .array();
        }

        static Part decode(byte[] header) {
            ByteBuffer fields = ByteBuffer.wrap(header);
            return new Part(fields.getLong(), fields.getLong(), fields.getLong());
        }
    }

    record Refusal(long block, String reason) {
        byte[] encode() {
            return numberAndText(block, reason);
        }

        static Refusal decode(byte[] header) {
            return new Refusal(ByteBuffer.wrap(header).getLong(), textOf(header));
        }
    }

    private static byte[] numberAndText(long number, String text) {
        byte[] bytes = text.getBytes(UTF_8);
        int length = Math.min(bytes.length, Endpoint.HEADER_MAX - Long.BYTES);
        return ByteBuffer.allocate(Long.BYTES + length)
            .putLong(number)
            .put(bytes, 0, length)
            .array();
    }

    private static String textOf(byte[] header) {
        return new String(header, Long.BYTES, header.length - Long.BYTES, UTF_8);
    }
}
