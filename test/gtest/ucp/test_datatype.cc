// Contiguous, scattered and generic buffers, through every kind of message.
#include "ucp/fixture.h"

#include <algorithm>
#include <random>

namespace
{

enum Layout {
    CONTIGUOUS,
    SCATTERED,
    GENERIC
};

// The same bytes, laid out in one of the three ways.
class Buffer
{
public:
    Buffer(Layout layout, const Bytes &content) : layout(layout), size(content.size())
    {
        std::mt19937 random(test_seed() + content.size() + (content.empty() ? 0 : content[0]));
        // Scattered pieces are of all sizes, and some are empty.
        for (size_t offset = 0; offset < size || pieces.empty();) {
            size_t length = layout == SCATTERED ? random() % 4 * (random() % (size / 8 + 2)) : size;
            pieces.push_back(slice(content, offset, std::min(length, size - offset)));
            iov.push_back({pieces.back().data(), pieces.back().size()});
            offset += pieces.back().size();
        }
        if (layout == GENERIC) {
            // The table is gone when the call returns, as in MPICH.
            auto ops = std::make_unique<ucp_generic_dt_ops_t>(
                ucp_generic_dt_ops_t{start_pack, start, packed_size, pack, unpack, finish});
            require_ok(ucp_dt_create_generic(ops.get(), this, &type), "ucp_dt_create_generic");
        }
    }

    ~Buffer()
    {
        if (layout == GENERIC && !destroy_in_finish)
            ucp_dt_destroy(type);
    }

    // A generic buffer is no address at all, so the library cannot get away with copying it.
    Data data() const
    {
        if (layout == GENERIC)
            return {COOKIE, COUNT, type};
        return layout == SCATTERED ? Data(iov.data(), iov.size(), ucp_dt_make_iov()) : pieces[0];
    }

    Bytes content() const
    {
        Bytes bytes;
        for (const Bytes &piece : pieces)
            bytes.insert(bytes.end(), piece.begin(), piece.end());
        return bytes;
    }

    void expect_uses(int started, int finished) const
    {
        EXPECT_EQ(layout == GENERIC ? started : 0, starts);
        EXPECT_EQ(layout == GENERIC ? finished : 0, finishes);
    }

    int starts = 0, finishes = 0;
    bool destroy_in_finish = false;
    ucs_status_t unpack_status = UCS_OK;

private:
    static inline void *const COOKIE = reinterpret_cast<void *>(0x10);
    static constexpr size_t COUNT = 3, ELEMENT = 7;

    static Buffer &active(void *state)
    {
        auto &self = *static_cast<Buffer *>(state);
        EXPECT_EQ(self.finishes + 1, self.starts);
        return self;
    }

    static void *start(void *context, void *buffer, size_t count)
    {
        EXPECT_TRUE(buffer == COOKIE && count == COUNT);
        static_cast<Buffer *>(context)->starts++;
        return context;
    }

    static void *start_pack(void *context, const void *buffer, size_t count)
    {
        return start(context, const_cast<void *>(buffer), count);
    }

    static size_t packed_size(void *state)
    {
        return active(state).size;
    }

    // Packs whole elements only, and so usually less than it was offered room for.
    static size_t pack(void *state, size_t offset, void *out, size_t room)
    {
        Buffer &self = active(state);
        size_t left = self.size - offset, length = left <= room ? left : room - room % ELEMENT;
        std::copy_n(self.pieces[0].begin() + offset, length, static_cast<uint8_t *>(out));
        return length;
    }

    static ucs_status_t unpack(void *state, size_t offset, const void *in, size_t length)
    {
        Buffer &self = active(state);
        EXPECT_LE(offset + length, self.size);
        std::copy_n(static_cast<const uint8_t *>(in), length, self.pieces[0].begin() + offset);
        return self.unpack_status;
    }

    static void finish(void *state)
    {
        Buffer &self = active(state);
        self.finishes++;
        if (self.destroy_in_finish)
            ucp_dt_destroy(self.type);
    }

    Layout layout;
    size_t size;
    std::vector<Bytes> pieces;
    std::vector<ucp_dt_iov_t> iov;
    ucp_datatype_t type = 0;
};

class Datatype : public PairTest
{
protected:
    // The function posts the send and the receive; this checks them for every pair of layouts.
    static void every_layout(const std::function<std::vector<Op *>(Buffer &, Buffer &)> &post,
                             size_t shortest = 0)
    {
        for (size_t size : TYPICAL_SIZES) {
            for (int pair = 0; pair < 9 && size >= shortest; pair++) {
                SCOPED_TRACE(testing::Message() << size << " bytes from layout " << pair / 3
                                                << " to layout " << pair % 3);
                Buffer out(Layout(pair / 3), pattern(size, pair)),
                    in(Layout(pair % 3), blank(size));
                std::vector<Op *> ops = post(out, in);
                expect_all_ok(ops);
                EXPECT_EQ(size, ops.back()->info.length);
                EXPECT_TRUE(same(out.content(), in.content()));
                out.expect_uses(1, 1);
                in.expect_uses(1, 1);
            }
        }
    }

    std::vector<Op *> unexpected(Buffer &out, Buffer &in)
    {
        Op &sent = tag_send(*ep, out.data(), 1);
        arrival(*receiver, 1);
        return {&sent, &tag_recv(*receiver, in.data(), 1)};
    }
};
ON_TRANSPORTS(Datatype);

TEST_P(Datatype, ExpectedMessages)
{
    every_layout([&](Buffer &out, Buffer &in) -> std::vector<Op *> {
        Op &received = tag_recv(*receiver, in.data(), 1);
        in.expect_uses(1, 0);
        return {&tag_send(*ep, out.data(), 1), &received};
    });
}

TEST_P(Datatype, UnexpectedMessagesWithAnyThreshold)
{
    for (const char *threshold : {"auto", "0", "inf"}) {
        env.set("UCX_RNDV_THRESH", threshold);
        restart();
        every_layout([&](Buffer &out, Buffer &in) { return unexpected(out, in); });
    }
}

TEST_P(Datatype, SynchronousSends)
{
    every_layout([&](Buffer &out, Buffer &in) -> std::vector<Op *> {
        return {&tag_send_sync(*ep, out.data(), 1), &tag_recv(*receiver, in.data(), 1)};
    });
}

TEST_P(Datatype, Streams)
{
    every_layout(
        [&](Buffer &out, Buffer &in) -> std::vector<Op *> {
            return {&stream_send(*ep, out.data()), &stream_recv(back(), in.data())};
        },
        1);
}

TEST_P(Datatype, ActiveMessages)
{
    void *kept = nullptr;
    keep_active_messages(*receiver, 1, &kept);
    const Bytes header = pattern(33, 1);
    for (uint32_t flags : {UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV}) {
        every_layout(
            [&](Buffer &out, Buffer &in) -> std::vector<Op *> {
                kept = nullptr;
                Op &sent = am_send(*ep, 1, header, out.data(), flags);
                progress_until([&] { return kept != nullptr; }, "the handler");
                return {&sent, &am_recv(*receiver, kept, in.data())};
            },
            1);
    }
}

TEST_P(Datatype, ShortMessageFillsOnlyTheStart)
{
    for (Layout layout : {SCATTERED, GENERIC}) {
        for (size_t size : TYPICAL_SIZES) {
            Buffer out(CONTIGUOUS, pattern(size, 1)), in(layout, blank(2 * size + 9));
            expect_all_ok(unexpected(out, in));
            Bytes expected = blank(2 * size + 9);
            fill_pattern(expected.data(), size, 1);
            EXPECT_TRUE(same(expected, in.content()));
        }
    }
}

TEST_P(Datatype, MorePiecesThanASystemCallTakes)
{
    const size_t count = 3000, piece = 50;
    Bytes out = pattern(count * piece, 1), in = blank(out.size());
    std::vector<ucp_dt_iov_t> gather, scatter;
    for (size_t i = count; i-- > 0;) {
        gather.push_back({&out[i * piece], piece});
        scatter.push_back({&in[i * piece], piece});
    }
    expect_all_ok({&tag_send(*ep, {gather.data(), count, ucp_dt_make_iov()}, 1),
                   &tag_recv(*receiver, {scatter.data(), count, ucp_dt_make_iov()}, 1)});
    EXPECT_TRUE(same(out, in));
    const Data no_pieces(nullptr, 0, ucp_dt_make_iov());
    expect_all_ok({&tag_send(*ep, no_pieces, 1), &tag_recv(*receiver, no_pieces, 1)});
}

TEST_P(Datatype, ContiguousElementsOfAnySize)
{
    for (size_t element : {0, 1, 3, 8, 24, 4099}) {
        ucp_datatype_t type = ucp_dt_make_contig(element);
        Bytes out = pattern(element * 37, 1), in = blank(out.size());
        Op &received = tag_recv(*receiver, {in.data(), 37, type}, 1);
        expect_all_ok({&tag_send(*ep, {out.data(), 37, type}, 1), &received});
        EXPECT_EQ(out.size(), received.info.length);
        EXPECT_TRUE(same(out, in));
        ucp_dt_destroy(type);
    }
}

TEST_P(Datatype, QueuedSendStartsAtOnce)
{
    Bytes filler = pattern(4 * KiB, 1), sink = filler;
    std::vector<Op *> ops;
    for (int i = 0; i < 2000; i++)
        ops.push_back(&tag_send(*ep, filler, 2));
    Buffer out(GENERIC, pattern(100, 1));
    ops.push_back(&tag_send_sync(*ep, out.data(), 1));
    EXPECT_EQ(1, out.starts);
    recv_pattern(*receiver, 100, 1);
    for (int i = 0; i < 2000; i++)
        ops.push_back(&tag_recv(*receiver, sink, 2));
    expect_all_ok(ops);
    out.expect_uses(1, 1);
}

TEST_P(Datatype, CancelFinishesOnce)
{
    Buffer in(GENERIC, blank(100));
    Op &received = tag_recv(*receiver, in.data(), 1);
    ucp_request_cancel(receiver->worker, received.request);
    EXPECT_EQ(UCS_ERR_CANCELED, received.status);
    in.expect_uses(1, 1);
}

TEST_P(Datatype, TruncationFinishesOnce)
{
    for (Layout layout : {SCATTERED, GENERIC}) {
        for (size_t size : TYPICAL_SIZES) {
            Buffer out(layout, pattern(size + 1, 1)), in(layout, blank(size));
            std::vector<Op *> ops = unexpected(out, in);
            EXPECT_EQ(UCS_ERR_MESSAGE_TRUNCATED, ops[1]->wait());
            EXPECT_OK(ops[0]->wait());
            out.expect_uses(1, 1);
            in.expect_uses(1, 1);
        }
    }
}

TEST_P(Datatype, FinishMayDestroyTheType)
{
    for (size_t size : TYPICAL_SIZES) {
        Buffer out(GENERIC, pattern(size, 1)), in(GENERIC, blank(size));
        out.destroy_in_finish = in.destroy_in_finish = true;
        expect_all_ok(unexpected(out, in));
        EXPECT_TRUE(same(out.content(), in.content()));
        out.expect_uses(1, 1);
        in.expect_uses(1, 1);
    }
}

TEST_P(Datatype, UnpackErrorFailsTheReceive)
{
    for (size_t size : TYPICAL_SIZES) {
        Buffer out(CONTIGUOUS, pattern(size + 1, 1)), in(GENERIC, blank(size + 1));
        in.unpack_status = UCS_ERR_IO_ERROR;
        std::vector<Op *> ops = unexpected(out, in);
        EXPECT_EQ(UCS_ERR_IO_ERROR, ops[1]->wait());
        ops[0]->wait();
        in.expect_uses(1, 1);
    }
}

TEST(DatatypeQuery, GivesThePackedSize)
{
    for (Layout layout : {CONTIGUOUS, SCATTERED, GENERIC}) {
        Buffer buffer(layout, pattern(1000, 1));
        auto attr = garbage<ucp_datatype_attr_t>();
        attr.field_mask = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE | UCP_DATATYPE_ATTR_FIELD_BUFFER |
                          UCP_DATATYPE_ATTR_FIELD_COUNT;
        attr.buffer = buffer.data().buffer;
        attr.count = buffer.data().count;
        EXPECT_OK(ucp_dt_query(buffer.data().type, &attr));
        EXPECT_EQ(1000U, attr.packed_size);
        buffer.expect_uses(1, 1);
    }
}

} // namespace
