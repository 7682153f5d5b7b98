// Tagged messages: sizes, order, matching, probing, cancelling and truncation.
#include "ucm/api/ucm.h"
#include "ucp/fixture.h"

#include <algorithm>
#include <deque>
#include <random>
#include <sys/mman.h>

namespace
{

class Tag : public PairTest
{
protected:
    enum First {
        RECEIVE_FIRST,
        SEND_FIRST
    };

    // Both buffers are unaligned, and the receive buffer is longer than the message.
    void transfer(size_t size, First first)
    {
        SCOPED_TRACE(size);
        Bytes out = pattern(size + 1, size), in = blank(size + 67), expected = in;
        std::copy(out.begin() + 1, out.end(), expected.begin() + 3);
        Data source(out.data() + 1, size), sink(&in[3], size + 32);
        Op *received = first == RECEIVE_FIRST ? &tag_recv(*receiver, sink, size) : nullptr;
        Op &sent = tag_send(*ep, source, size);
        sent.then([&] { fill_pattern(out.data(), out.size(), size + 1); });
        if (first == SEND_FIRST) {
            EXPECT_EQ(size, arrival(*receiver, size).length);
            received = &tag_recv(*receiver, sink, size);
        }
        expect_all_ok({received, &sent});
        EXPECT_EQ(size, received->info.length);
        EXPECT_EQ(size, received->info.sender_tag);
        EXPECT_TRUE(same(expected, in));
    }

    // All the messages have one tag, so only their order can bring each to its buffer.
    void burst(const std::vector<size_t> &sizes, First first)
    {
        std::vector<Bytes> out, in;
        std::vector<Op *> sends, receives;
        for (size_t size : sizes) {
            out.push_back(pattern(size, out.size()));
            in.push_back(blank(size));
        }
        auto post_receives = [&] {
            for (Bytes &buffer : in)
                receives.push_back(&tag_recv(*receiver, buffer, 7));
        };
        if (first == RECEIVE_FIRST)
            post_receives();
        for (Bytes &buffer : out)
            sends.push_back(&tag_send(*ep, buffer, 7));
        if (first == SEND_FIRST) {
            exchange(*ep, *receiver);
            post_receives();
        }
        expect_all_ok(receives);
        expect_all_ok(sends);
        for (size_t i = 0; i < sizes.size(); i++) {
            ASSERT_EQ(sizes[i], receives[i]->info.length) << "message " << i;
            ASSERT_TRUE(same(out[i], in[i])) << "message " << i;
        }
    }

    bool is_queued(ucp_tag_t tag, ucp_tag_t mask = EXACT)
    {
        ucp_tag_recv_info_t info;
        return ucp_tag_probe_nb(receiver->worker, tag, mask, 0, &info) != nullptr;
    }

    void cancel(Op &op)
    {
        ucp_request_cancel(receiver->worker, op.request);
        EXPECT_EQ(UCS_ERR_CANCELED, op.status) << "the callback belongs inside the cancel call";
    }

    void truncate(size_t size, size_t room, First first)
    {
        SCOPED_TRACE(testing::Message() << size << " bytes into " << room);
        Bytes out = pattern(size, 1), in = blank(size);
        Op &sent = tag_send(*ep, out, 0x55);
        if (first == SEND_FIRST)
            arrival(*receiver, 0x55);
        Op &received = tag_recv(*receiver, {in.data(), room}, 0, 0, AS_REQUEST);
        EXPECT_EQ(UCS_ERR_MESSAGE_TRUNCATED, received.wait());
        EXPECT_OK(sent.wait());
        EXPECT_EQ(0x55U, received.info.sender_tag);
        EXPECT_EQ(size, received.info.length);
        exchange(*ep, *receiver);
        EXPECT_TRUE(same(blank(size), in));
    }
};
ON_TRANSPORTS(Tag);

TEST_P(Tag, ExpectedMessagesOfEverySize)
{
    for (size_t size : sizes_up_to(4 * MiB))
        transfer(size, RECEIVE_FIRST);
}

TEST_P(Tag, UnexpectedMessagesOfEverySize)
{
    for (size_t size : sizes_up_to(4 * MiB))
        transfer(size, SEND_FIRST);
}

// Limits inside a library are powers of two less a header.
TEST_P(Tag, SizesJustBelowPowersOfTwo)
{
    std::vector<size_t> sizes;
    for (size_t power = 64; power <= 64 * KiB; power *= 2)
        for (size_t less = 1; less <= 64; less++)
            sizes.push_back(power - less);
    burst(sizes, RECEIVE_FIRST);
}

TEST_P(Tag, AnyRendezvousThreshold)
{
    for (const char *threshold : {"0", "100", "inf"}) {
        env.set("UCX_RNDV_THRESH", threshold);
        restart();
        for (size_t size : {size_t(0), size_t(1), size_t(99), size_t(100), 70 * KiB, 2 * MiB + 5})
            for (First first : {RECEIVE_FIRST, SEND_FIRST})
                transfer(size, first);
    }
}

TEST_P(Tag, OrderHoldsAcrossSizes)
{
    std::vector<size_t> sizes;
    for (size_t one : TYPICAL_SIZES)
        for (size_t other : TYPICAL_SIZES)
            sizes.insert(sizes.end(), {one, other});
    burst(sizes, RECEIVE_FIRST);
    burst(sizes, SEND_FIRST);
}

TEST_P(Tag, BurstsOverflowEveryQueue)
{
    burst(std::vector<size_t>(5000, 8), SEND_FIRST);
    burst(std::vector<size_t>(3000, 3000), RECEIVE_FIRST);
    burst(std::vector<size_t>(200, 70 * KiB), SEND_FIRST);
}

// Neither side has heard from the other when both start.
TEST_P(Tag, BothSidesSendAtOnce)
{
    const size_t count = 40;
    std::vector<Bytes> out;
    std::vector<Op *> sends;
    auto size_of = [](size_t i) { return TYPICAL_SIZES[i / 2 % std::size(TYPICAL_SIZES)]; };
    for (size_t i = 0; i < count; i++) {
        out.push_back(pattern(size_of(i), i));
        sends.push_back(&tag_send(i % 2 ? *ep : back(), out.back(), i));
    }
    for (size_t i = 0; i < count; i++)
        recv_pattern(i % 2 ? *receiver : *sender, size_of(i), i);
    expect_all_ok(sends);
}

// Open MPI reports unmaps itself, and warns of corruption unless both of the tests say OK.
TEST_P(Tag, RemappedBufferSendsItsNewBytes)
{
    ucm_set_external_event(UCM_EVENT_VM_UNMAPPED);
    EXPECT_OK(ucm_test_events(UCM_EVENT_VM_UNMAPPED));
    EXPECT_OK(ucm_test_external_events(UCM_EVENT_VM_UNMAPPED));
    void *buffer = nullptr;
    for (ucp_tag_t tag = 0; tag < 4; tag++) {
        if (tag == 2)
            ucm_vm_munmap(buffer, MiB);
        buffer = mmap(buffer, MiB, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | (tag == 0 ? 0 : MAP_FIXED), -1, 0);
        ASSERT_NE(MAP_FAILED, buffer);
        fill_pattern(buffer, MiB, tag);
        Op &sent = tag_send(*ep, {buffer, MiB}, tag);
        recv_pattern(*receiver, MiB, tag);
        EXPECT_OK(sent.wait());
    }
    munmap(buffer, MiB);
}

TEST_P(Tag, MaskSelectsAnyBits)
{
    const ucp_tag_t tag = 0x0123456789abcdef;
    for (int bit = 0; bit < 64; bit++) {
        ucp_tag_t ignored = ucp_tag_t(1) << bit, checked = ucp_tag_t(1) << (bit + 29) % 64;
        Op &received = tag_recv(*receiver, NOTHING, tag, ~ignored);
        Op &wrong = tag_send(*ep, NOTHING, tag ^ checked);
        Op &right = tag_send(*ep, NOTHING, tag ^ ignored);
        expect_all_ok({&received, &right});
        EXPECT_EQ(tag ^ ignored, received.info.sender_tag);
        Op &left_over = tag_recv(*receiver, NOTHING, tag, ~checked);
        expect_all_ok({&left_over, &wrong});
        EXPECT_EQ(tag ^ checked, left_over.info.sender_tag);
    }
}

TEST_P(Tag, EarliestReceiveWinsWhateverItsMask)
{
    std::vector<ucp_tag_t> masks = {0, 0xff, 0xffff00, EXACT};
    do {
        std::vector<Op *> receives;
        for (ucp_tag_t mask : masks)
            receives.push_back(&tag_recv(*receiver, NOTHING, 0x123456, mask));
        for (Op *received : receives)
            expect_all_ok({&tag_send(*ep, NOTHING, 0x123456), received});
    } while (std::next_permutation(masks.begin(), masks.end()));
}

TEST_P(Tag, DeepQueuesMatchLastFirst)
{
    const ucp_tag_t depth = 2048, any_source = ~(ucp_tag_t(0xfffff) << 20);
    for (First first : {RECEIVE_FIRST, SEND_FIRST}) {
        std::vector<ucp_tag_t> out(depth), in(depth);
        std::vector<Op *> ops;
        auto receive = [&](ucp_tag_t i) {
            ops.push_back(&tag_recv(*receiver, {&in[i], 8}, i << 40, any_source));
        };
        for (ucp_tag_t i = 0; i < depth && first == RECEIVE_FIRST; i++)
            receive(i);
        for (ucp_tag_t i = depth; i-- > 0;) {
            out[i] = i << 40 | (i % 5) << 20;
            ops.push_back(&tag_send(*ep, {&out[i], 8}, out[i]));
        }
        exchange(*ep, *receiver);
        for (ucp_tag_t i = 0; i < depth && first == SEND_FIRST; i++)
            receive(i);
        expect_all_ok(ops);
        EXPECT_TRUE(out == in);
    }
}

TEST_P(Tag, AnySourceKeepsEachSendersOrder)
{
    const ucp_tag_t senders = 3, each = 15, source_bits = 0xff00;
    Options options;
    options.context.field_mask |= UCP_PARAM_FIELD_TAG_SENDER_MASK;
    options.context.tag_sender_mask = source_bits;
    restart(options);
    std::list<Node> others;
    std::list<Bytes> out;
    std::vector<Op *> sends;
    for (ucp_tag_t source = 0; source < senders; source++) {
        Endpoint &link =
            (has(OWN_WORKER) ? *sender : others.emplace_back(options)).connect(*receiver);
        for (ucp_tag_t i = 0; i < each; i++) {
            out.push_back(pattern(TYPICAL_SIZES[i % 5], source * each + i));
            sends.push_back(&tag_send(link, out.back(), source << 8 | 1));
        }
    }
    size_t next[senders] = {};
    for (size_t n = 0; n < senders * each; n++) {
        Bytes in = blank(TYPICAL_SIZES[4]);
        Op &received = tag_recv(*receiver, in, 1, ~source_bits);
        ASSERT_OK(received.wait());
        size_t source = received.info.sender_tag >> 8, i = next[source]++;
        in.resize(received.info.length);
        EXPECT_TRUE(same(pattern(TYPICAL_SIZES[i % 5], source * each + i), in));
    }
    expect_all_ok(sends);
}

TEST_P(Tag, ProbeLeavesTheMessageQueued)
{
    EXPECT_FALSE(is_queued(0, 0));
    Bytes out = pattern(100, 5);
    Op &sent = tag_send(*ep, out, 5);
    EXPECT_EQ(5U, arrival(*receiver, 5).sender_tag);
    EXPECT_TRUE(is_queued(0xf5, 0x0f));
    EXPECT_FALSE(is_queued(4));
    recv_pattern(*receiver, 100, 5);
    EXPECT_FALSE(is_queued(0, 0));
    EXPECT_OK(sent.wait());
}

TEST_P(Tag, ProbeWithRemoveReservesTheMessage)
{
    for (size_t size : TYPICAL_SIZES) {
        Bytes out = pattern(size, 1), later = pattern(9, 3), in = blank(size);
        Op &first = tag_send(*ep, out, 3), &second = tag_send(*ep, later, 3);
        ucp_tag_recv_info_t info;
        ucp_tag_message_h message = nullptr;
        progress_until(
            [&] { return (message = ucp_tag_probe_nb(receiver->worker, 0, 0, 1, &info)); }, "it");
        EXPECT_EQ(size, info.length);
        recv_pattern(*receiver, 9, 3);
        Op &received = tag_recv(*receiver, in, message);
        expect_all_ok({&received, &first, &second});
        EXPECT_EQ(3U, received.info.sender_tag);
        EXPECT_EQ(size, received.info.length);
        EXPECT_TRUE(same(out, in));
    }
}

TEST_P(Tag, TruncationLeavesTheBufferUnwritten)
{
    for (size_t size : {size_t(1), size_t(700), 20 * KiB, 600 * KiB})
        for (size_t room : {size_t(0), size / 2, size - 1})
            for (First first : {RECEIVE_FIRST, SEND_FIRST})
                truncate(size, room, first);
}

TEST_P(Tag, TruncationOfAFragmentedEagerMessage)
{
    env.set("UCX_RNDV_THRESH", "inf");
    restart();
    for (First first : {RECEIVE_FIRST, SEND_FIRST})
        truncate(2 * MiB, MiB, first);
}

TEST_P(Tag, SynchronousSendEndsOnlyOnceMatched)
{
    for (size_t size : TYPICAL_SIZES) {
        Bytes out = pattern(size, 1);
        Op &sent = tag_send_sync(*ep, out, 1);
        arrival(*receiver, 1);
        settle();
        EXPECT_FALSE(sent.done()) << size;
        recv_pattern(*receiver, size, 1);
        EXPECT_OK(sent.wait());

        Bytes in = blank(size);
        expect_all_ok({&tag_recv(*receiver, in, 2), &tag_send_sync(*ep, out, 2)});
        EXPECT_TRUE(same(out, in));
    }
}

TEST_P(Tag, SynchronousSendEndsWhenTruncated)
{
    Bytes out = pattern(100, 1), in = blank(10);
    Op &received = tag_recv(*receiver, in, 1);
    EXPECT_OK(tag_send_sync(*ep, out, 1).wait());
    EXPECT_EQ(UCS_ERR_MESSAGE_TRUNCATED, received.wait());
}

TEST_P(Tag, CancelledReceiveMatchesNothing)
{
    for (ucp_tag_t mask : {EXACT, ucp_tag_t(0xf), ucp_tag_t(0)}) {
        Bytes dropped = blank(8), in = blank(8);
        Op &first = tag_recv(*receiver, dropped, 1, mask),
           &second = tag_recv(*receiver, in, 1, mask);
        cancel(first);
        send_pattern(*ep, 8, 1);
        EXPECT_OK(second.wait());
        EXPECT_TRUE(same(pattern(8, 1), in));
        EXPECT_TRUE(same(blank(8), dropped));
    }
}

TEST_P(Tag, CancellingAMatchedReceiveDoesNothing)
{
    for (size_t size : TYPICAL_SIZES) {
        Bytes out = pattern(size, 1), in = blank(size);
        Op &sent = tag_send(*ep, out, 1);
        arrival(*receiver, 1);
        Op &received = tag_recv(*receiver, in, 1, EXACT, AS_REQUEST);
        if (!received.done())
            ucp_request_cancel(receiver->worker, received.request);
        expect_all_ok({&received, &sent});
        EXPECT_TRUE(same(out, in));
    }
}

TEST_P(Tag, CancellingASendDoesNothing)
{
    for (size_t size : TYPICAL_SIZES) {
        Bytes out = pattern(size, 1);
        std::vector<Op *> sends = {&tag_send(*ep, out, 1, AS_REQUEST), &tag_send_sync(*ep, out, 1)};
        for (Op *sent : sends)
            if (!sent->done())
                ucp_request_cancel(sender->worker, sent->request);
        recv_pattern(*receiver, size, 1);
        recv_pattern(*receiver, size, 1);
        expect_all_ok(sends);
    }
}

TEST_P(Tag, CancellingWhatIsNoRequestDoesNothing)
{
    const Bytes before(2048, 0xff);
    Bytes memory = before;

    ucp_request_cancel(sender->worker, &memory[1024]);
    EXPECT_TRUE(same(before, memory));
}

// Matching as two lists that are searched from the front.
class TagModel : public Tag
{
protected:
    struct Message {
        ucp_tag_t tag;
        Bytes data;
        Op *sent;
    };

    struct Receive {
        ucp_tag_t tag, mask;
        Bytes data;
        Op *op;
        const Message *match;
    };

    // Every mask has this bit, and so no receive of the model takes what exchange() sends.
    static constexpr ucp_tag_t OURS = ucp_tag_t(1) << 63;
    static constexpr size_t LONGEST = 40 * KiB;

    ucp_tag_t random_tag()
    {
        return OURS | (random() % 3) << 40 | (random() % 3) << 20 | random() % 2;
    }

    // Mostly the few masks of an MPI, but also more kinds than any table would expect.
    ucp_tag_t random_mask()
    {
        const ucp_tag_t usual[] = {EXACT, ~(0xfffffULL << 20), ~(0x7fffffULL << 40), 0xfffff, 0};
        return OURS | (random() % 4 ? usual[random() % std::size(usual)] : random());
    }

    auto find_message(ucp_tag_t tag, ucp_tag_t mask)
    {
        return std::find_if(unexpected.begin(), unexpected.end(),
                            [=](const Message *message) { return !((message->tag ^ tag) & mask); });
    }

    void send()
    {
        size_t size = random() % (random() % 8 ? 200 : LONGEST);
        Message &message = messages.emplace_back();
        message = {random_tag(), pattern(size, messages.size()), nullptr};
        message.sent = random() % 8 ? &tag_send(*ep, message.data, message.tag)
                                    : &tag_send_sync(*ep, message.data, message.tag);
        auto found = std::find_if(posted.begin(), posted.end(), [&](const Receive *receive) {
            return !((message.tag ^ receive->tag) & receive->mask);
        });
        if (found == posted.end()) {
            unexpected.push_back(&message);
        } else {
            (*found)->match = &message;
            posted.erase(found);
        }
    }

    Receive &add_receive(ucp_tag_t tag, ucp_tag_t mask)
    {
        Receive &receive = receives.emplace_back();
        receive = {tag, mask, blank(random() % 8 ? LONGEST : 100), nullptr, nullptr};
        auto found = find_message(tag, mask);
        if (found == unexpected.end()) {
            posted.push_back(&receive);
        } else {
            receive.match = *found;
            unexpected.erase(found);
        }
        return receive;
    }

    void receive(ucp_tag_t tag, ucp_tag_t mask)
    {
        Receive &receive = add_receive(tag, mask);
        receive.op = &tag_recv(*receiver, receive.data, tag, mask, AS_REQUEST);
    }

    // Which receive gets which message does not depend on timing, but the results of probe and
    // cancel do. They wait for a message that travels behind all the others.
    void probe(ucp_tag_t tag, ucp_tag_t mask, bool remove)
    {
        exchange(*ep, *receiver);
        ucp_tag_recv_info_t info;
        ucp_tag_message_h handle = ucp_tag_probe_nb(receiver->worker, tag, mask, remove, &info);
        auto found = find_message(tag, mask);
        ASSERT_EQ(found != unexpected.end(), handle != nullptr);
        if (handle == nullptr)
            return;
        EXPECT_EQ((*found)->tag, info.sender_tag);
        EXPECT_EQ((*found)->data.size(), info.length);
        if (remove) {
            Receive &receive = add_receive(tag, mask);
            receive.op = &tag_recv(*receiver, receive.data, handle);
        }
    }

    void cancel_one()
    {
        exchange(*ep, *receiver);
        auto victim = posted.begin() + random() % posted.size();
        require(!(*victim)->op->done(), "a receive that the model leaves unmatched");
        cancel(*(*victim)->op);
        posted.erase(victim);
    }

    static void check(const Receive &receive)
    {
        const Bytes &sent = receive.match->data;
        bool fits = sent.size() <= receive.data.size();
        ASSERT_EQ(fits ? UCS_OK : UCS_ERR_MESSAGE_TRUNCATED, receive.op->wait());
        ASSERT_EQ(receive.match->tag, receive.op->info.sender_tag);
        ASSERT_EQ(sent.size(), receive.op->info.length);
        ASSERT_TRUE(!fits || holds(receive.data.data(), sent));
        ASSERT_OK(receive.match->sent->wait());
    }

    std::mt19937_64 random{test_seed()};
    std::deque<Message> messages;
    std::deque<Receive> receives;
    std::vector<Message *> unexpected;
    std::vector<Receive *> posted;
};
ON_TRANSPORTS(TagModel);

TEST_P(TagModel, RandomOperationsAgreeWithIt)
{
    for (int step = 0; step < 3000 && !HasFailure(); step++) {
        // The two queues take turns to grow.
        unsigned dice = random() % 100, sends = step / 300 % 2 ? 60 : 20;
        ucp_tag_t tag = random_tag(), mask = random_mask();
        if (dice < sends)
            send();
        else if (dice < 80)
            receive(tag, mask);
        else if (dice < 88)
            probe(tag, mask, dice % 2);
        else if (dice < 91 && !posted.empty())
            cancel_one();
        else
            progress_all();
    }
    while (!posted.empty())
        cancel_one();
    while (!unexpected.empty())
        receive(OURS, OURS);
    for (const Receive &receive : receives)
        if (receive.match != nullptr && !HasFailure())
            check(receive);
    EXPECT_FALSE(is_queued(0, 0));
}

// Needs 8 GiB of memory.
class LongMessage : public PairTest
{
protected:
    static constexpr size_t SIZE = (size_t(4) << 30) + 3 * MiB;

    void SetUp() override
    {
        PairTest::SetUp();
        for (size_t offset = 0; offset < SIZE; offset += MiB)
            fill_pattern(&out[offset], MiB, offset / MiB);
    }

    void expect_copied()
    {
        EXPECT_TRUE(same(out, in));
        memset(in.data(), 0, SIZE);
    }

    Bytes out = Bytes(SIZE), in = Bytes(SIZE);
};
ON_TRANSPORTS(LongMessage);

TEST_P(LongMessage, Over4GiB)
{
    // Each step gets a deadline in proportion to its size.
    auto wait = [](const std::vector<Op *> &ops) {
        for (Op *op : ops)
            for (double end = seconds_now() + 600; !op->done() && seconds_now() < end;)
                progress_all();
        expect_all_ok(ops);
    };
    Op &received = tag_recv(*receiver, in, 1);
    wait({&tag_send(*ep, out, 1), &received});
    EXPECT_EQ(SIZE, received.info.length);
    expect_copied();

    wait({&stream_recv(back(), in), &stream_send(*ep, out)});
    expect_copied();

    void *offered = nullptr;
    keep_active_messages(*receiver, 1, &offered);
    const Bytes no_header;
    Op &sent = am_send(*ep, 1, no_header, out, UCP_AM_SEND_FLAG_RNDV);
    progress_until([&] { return offered != nullptr; }, "the handler");
    wait({&am_recv(*receiver, offered, in), &sent});
    expect_copied();

    Region sink(*receiver, in.data(), SIZE), source(*receiver, out.data(), SIZE);
    Remote to(*ep, sink.describe()), from(*ep, source.describe());
    wait({&put(*ep, out, to.base, to.key), &flush(*ep)});
    expect_copied();
    wait({&get(*ep, in, from.base, from.key)});
    expect_copied();
}

} // namespace
