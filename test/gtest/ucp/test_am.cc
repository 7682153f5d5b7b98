// Active messages and streams.
#include "ucp/fixture.h"

#include <algorithm>
#include <deque>
#include <random>

namespace
{

class Am : public PairTest
{
protected:
    static constexpr unsigned ID = 1;

    struct Message {
        Bytes header, data;
        void *descriptor;
        size_t length;
        uint64_t attributes;
        ucp_ep_h reply;
        Op *fetch;
    };

    using Handler = std::function<ucs_status_t(Message &)>;

    void handle(Node &node, unsigned id, const Handler &handler, uint32_t flags = 0)
    {
        auto param = garbage<ucp_am_handler_param_t>();
        param.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                           UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS;
        param.id = id;
        param.flags = flags | UCP_AM_FLAG_WHOLE_MSG;
        param.arg = &handlers.emplace_back(this, handler);
        param.cb = handler ? dispatch : nullptr;
        ASSERT_OK(ucp_worker_set_am_recv_handler(node.worker, &param));
    }

    static ucs_status_t dispatch(void *arg, const void *header, size_t header_length, void *data,
                                 size_t length, const ucp_am_recv_param_t *param)
    {
        auto &[self, handler] = *static_cast<std::pair<Am *, Handler> *>(arg);
        Message &message = self->inbox.emplace_back();
        const auto *start = static_cast<const uint8_t *>(header);
        message = {Bytes(start, start + header_length), {}, data, length, param->recv_attr, {}, {}};
        if (param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP)
            message.reply = param->reply_ep;
        return handler(message);
    }

    // The handler keeps the data whenever it may.
    void handle_the_older_way(uint16_t id)
    {
        auto handler = [](void *arg, void *data, size_t length, ucp_ep_h reply, unsigned flags) {
            auto *start = static_cast<uint8_t *>(data);
            static_cast<std::deque<Message> *>(arg)->push_back(
                {{}, Bytes(start, start + length), data, length, flags, reply, nullptr});
            return flags & UCP_CB_PARAM_FLAG_DATA ? UCS_INPROGRESS : UCS_OK;
        };
        ASSERT_OK(ucp_worker_set_am_handler(receiver->worker, id, handler, &inbox,
                                            UCP_AM_FLAG_WHOLE_MSG));
    }

    // Gets the data inside the handler, however it travels.
    static Handler take(Node &node, ucs_status_t after_fetch = UCS_OK)
    {
        return [&node, after_fetch](Message &message) {
            message.data = blank(message.length);
            if (message.attributes & UCP_AM_RECV_ATTR_FLAG_RNDV) {
                message.fetch = &am_recv(node, message.descriptor, message.data);
                return after_fetch;
            }
            std::copy_n(static_cast<uint8_t *>(message.descriptor), message.length,
                        message.data.begin());
            return UCS_OK;
        };
    }

    static ucs_status_t keep(Message &)
    {
        return UCS_INPROGRESS;
    }

    Message &next()
    {
        progress_until([&] { return inbox.size() > taken; }, "an active message");
        Message &message = inbox[taken++];
        if (message.fetch != nullptr) {
            EXPECT_OK(message.fetch->wait());
            EXPECT_EQ(message.length, message.fetch->info.length);
        }
        return message;
    }

    Message &deliver(size_t header_size, size_t size, uint32_t flags = 0)
    {
        SCOPED_TRACE(testing::Message() << header_size << " + " << size << " bytes");
        Bytes header = pattern(header_size, size + 1), out = pattern(size, size);
        Op &sent = am_send(*ep, ID, header, out, flags);
        Message &message = next();
        EXPECT_OK(sent.wait());
        EXPECT_TRUE(same(header, message.header));
        EXPECT_TRUE(same(out, message.data));
        return message;
    }

    size_t header_limit()
    {
        auto attr = garbage<ucp_worker_attr_t>();
        attr.field_mask = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER;
        require_ok(ucp_worker_query(sender->worker, &attr), "ucp_worker_query");
        return attr.max_am_header;
    }

    std::list<std::pair<Am *, Handler>> handlers;
    std::deque<Message> inbox;
    size_t taken = 0;
};
ON_TRANSPORTS(Am);

TEST_P(Am, SendEndsBeforeTheHandlerOfItsAnswer)
{
    const Bytes header, out = pattern(100, 1);
    Endpoint &back = receiver->connect(*sender);
    handle(*receiver, ID, take(*receiver));
    deliver(0, 8);
    for (int round = 0; round < 3; round++) {
        Op &sent = am_send(*ep, ID, header, out, UCP_AM_SEND_FLAG_RNDV);
        handle(*sender, ID + 1, [&](Message &) {
            EXPECT_TRUE(sent.done());
            return UCS_OK;
        });
        // The end of the send and the answer pile up for one call of progress.
        sender->paused = sender->worker != receiver->worker;
        next();
        Op &answer = am_send(back, ID + 1, header, NOTHING);
        progress_for(0.002);
        sender->paused = false;
        next();
        EXPECT_OK(answer.wait());
        EXPECT_OK(sent.wait());
    }
}

TEST_P(Am, EverySize)
{
    handle(*receiver, ID, take(*receiver));
    for (size_t size : sizes_up_to(MiB))
        deliver(size % 3 * 12, size);
}

TEST_P(Am, HeadersUpToTheLimit)
{
    handle(*receiver, ID, take(*receiver, UCS_INPROGRESS));
    ASSERT_GE(header_limit(), 8000U) << "MPICH sends that much";
    for (size_t header_size : {size_t(1), size_t(255), size_t(8000), header_limit()})
        for (size_t size : TYPICAL_SIZES)
            for (uint32_t flags : {0, int(UCP_AM_SEND_FLAG_REPLY)})
                deliver(header_size, size, flags);
    Bytes too_long(header_limit() + 1);
    std::string log = stderr_of(
        [&] { EXPECT_EQ(UCS_ERR_INVALID_PARAM, am_send(*ep, ID, too_long, NOTHING).status); });
    EXPECT_TRUE(one_line(log, "header"));
}

TEST_P(Am, FlagsChooseEagerOrRendezvous)
{
    handle(*receiver, ID, take(*receiver));
    for (size_t size : TYPICAL_SIZES) {
        EXPECT_EQ(nullptr, deliver(8, size + 1, UCP_AM_SEND_FLAG_EAGER).fetch);
        EXPECT_NE(nullptr, deliver(8, size + 1, UCP_AM_SEND_FLAG_RNDV).fetch);
    }
}

TEST_P(Am, CopiedHeadersSurviveAFullQueue)
{
    const size_t count = 2000;
    handle(*receiver, ID, take(*receiver));
    Bytes out = pattern(3000, 1);
    std::vector<Op *> sends;
    for (size_t i = 0; i < count; i++) {
        Bytes header = pattern(40, i);
        sends.push_back(&am_send(*ep, ID, header, out, UCP_AM_SEND_FLAG_COPY_HEADER));
        fill_pattern(header.data(), header.size(), count);
    }
    for (size_t i = 0; i < count; i++) {
        Message &message = next();
        ASSERT_TRUE(same(pattern(40, i), message.header)) << i;
        ASSERT_TRUE(same(out, message.data)) << i;
    }
    expect_all_ok(sends);
}

TEST_P(Am, MessagesOfMixedSizesInFlight)
{
    handle(*receiver, ID, take(*receiver));
    Endpoint &second = sender->connect(*receiver);
    std::deque<Bytes> headers, out;
    std::vector<Op *> sends;
    for (uint8_t i = 0; i < 40; i++) {
        sends.push_back(&am_send(i % 2 ? *ep : second, ID, headers.emplace_back(1, i),
                                 out.emplace_back(pattern(TYPICAL_SIZES[i % 5], i)),
                                 i % 3 ? UCP_AM_SEND_FLAG_EAGER : 0));
    }
    std::vector<int> seen(sends.size());
    for (size_t i = 0; i < sends.size(); i++) {
        Message &message = next();
        EXPECT_EQ(0, seen.at(message.header.at(0))++);
        EXPECT_TRUE(same(out[message.header[0]], message.data));
    }
    expect_all_ok(sends);
}

TEST_P(Am, HandlerAnswersOnTheReplyEndpoint)
{
    const Bytes no_header;
    std::vector<Op *> answers;
    handle(*sender, ID + 1, take(*sender));
    handle(*receiver, ID, [&](Message &message) {
        ucs_status_t status = take(*receiver)(message);
        if (message.reply != nullptr)
            answers.push_back(&am_send(message.reply, ID + 1, no_header, message.header));
        return status;
    });
    for (size_t size : TYPICAL_SIZES) {
        // The first round finds the receiver without an endpoint of its own.
        ASSERT_NE(nullptr, deliver(100, size, UCP_AM_SEND_FLAG_REPLY).reply);
        EXPECT_TRUE(same(pattern(100, size + 1), next().data));
        back();
    }
    expect_all_ok(answers);
}

using AmBetweenWorkers = Am;
ON_TRANSPORTS(AmBetweenWorkers, 0, OWN_WORKER);

// The application may have freed whatever it kept for that endpoint.
TEST_P(AmBetweenWorkers, HandlerNeverGetsAClosedReplyEndpoint)
{
    handle(*receiver, ID, take(*receiver));
    ucp_ep_h reply = deliver(0, 8, UCP_AM_SEND_FLAG_REPLY).reply;
    EXPECT_OK(finish(ucp_ep_close_nb(reply, UCP_EP_CLOSE_MODE_FLUSH)));
    Bytes out = pattern(8, 1);
    EXPECT_OK(am_send(*ep, ID, {}, out, UCP_AM_SEND_FLAG_REPLY).wait());
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET,
              am_send(*ep, ID, {}, out, UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_RNDV).wait());
    deliver(0, 9);
    EXPECT_EQ(2U, inbox.size());
}

TEST_P(Am, KeptDataOutlivesLaterTraffic)
{
    handle(*receiver, ID, keep, UCP_AM_FLAG_PERSISTENT_DATA);
    const Bytes header = pattern(5, 1);
    auto size_of = [](size_t i) { return i < 5 ? TYPICAL_SIZES[i] + 1 : 2000 + i; };
    for (size_t i = 0; i < 600; i++) {
        Bytes out = pattern(size_of(i), i);
        ASSERT_OK(am_send(*ep, ID, header, out, UCP_AM_SEND_FLAG_EAGER).wait());
        ASSERT_TRUE(next().attributes & UCP_AM_RECV_ATTR_FLAG_DATA);
    }
    for (size_t i = 0; i < inbox.size(); i++) {
        EXPECT_TRUE(holds(inbox[i].descriptor, pattern(size_of(i), i))) << i;
        ucp_am_data_release(receiver->worker, inbox[i].descriptor);
    }
}

TEST_P(Am, KeptRendezvousIsFetchedInAnyOrder)
{
    handle(*receiver, ID, keep);
    const Bytes no_header;
    std::deque<Bytes> out;
    std::vector<Op *> sends;
    for (size_t size : TYPICAL_SIZES) {
        sends.push_back(&am_send(*ep, ID, no_header, out.emplace_back(pattern(size + 1, size)),
                                 UCP_AM_SEND_FLAG_RNDV));
        EXPECT_EQ(size + 1, next().length);
    }
    settle();
    for (size_t i = sends.size(); i-- > 0;) {
        EXPECT_FALSE(sends[i]->done());
        Bytes in = blank(out[i].size());
        expect_all_ok({&am_recv(*receiver, inbox[i].descriptor, in), sends[i]});
        EXPECT_TRUE(same(out[i], in));
    }
}

TEST_P(Am, DroppedRendezvousEndsTheSend)
{
    const Bytes no_header, out = pattern(100 * KiB, 1);
    handle(*receiver, ID, [](Message &) { return UCS_OK; });
    EXPECT_OK(am_send(*ep, ID, no_header, out, UCP_AM_SEND_FLAG_RNDV).wait());
    next();
    handle(*receiver, ID, keep);
    Op &sent = am_send(*ep, ID, no_header, out, UCP_AM_SEND_FLAG_RNDV);
    ucp_am_data_release(receiver->worker, next().descriptor);
    EXPECT_OK(sent.wait());
}

TEST_P(Am, EachIdHasItsOwnHandler)
{
    const Bytes no_header;
    const unsigned ids[] = {0, 31, 32, 1000, 65535};
    unsigned called = 1;
    for (unsigned id : ids)
        handle(*receiver, id, [&called, id](Message &) { return called = id, UCS_OK; });
    for (unsigned id : ids) {
        EXPECT_OK(am_send(*ep, id, no_header, NOTHING).wait());
        next();
        EXPECT_EQ(id, called);
    }
}

TEST_P(Am, MessageWithoutAHandlerIsDropped)
{
    const Bytes no_header, out = pattern(100 * KiB, 1);
    handle(*receiver, ID, keep);
    handle(*receiver, ID, nullptr);
    stderr_of([&] {
        for (unsigned id : {ID, 500U})
            for (uint32_t flags : {UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV})
                am_send(*ep, id, no_header, out, flags).wait();
        exchange(*ep, *receiver);
    });
    EXPECT_EQ(0U, inbox.size());
    handle(*receiver, ID, take(*receiver));
    deliver(8, 8);
}

TEST_P(Am, DataIsAlignedOnRequest)
{
    Options options;
    options.worker.field_mask |= UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT;
    options.worker.am_alignment = 256;
    restart(options);
    handle(*receiver, ID, take(*receiver));
    for (size_t size : TYPICAL_SIZES)
        EXPECT_EQ(0U, uintptr_t(deliver(3, size + 1, UCP_AM_SEND_FLAG_EAGER).descriptor) % 256);
}

TEST_P(Am, OlderHandlerGetsTheDataOfARendezvous)
{
    handle_the_older_way(ID);
    for (size_t size : TYPICAL_SIZES) {
        Message &message = deliver(0, size, UCP_AM_SEND_FLAG_RNDV | UCP_AM_SEND_FLAG_REPLY);
        EXPECT_NE(nullptr, message.reply);
        ASSERT_EQ(UCP_CB_PARAM_FLAG_DATA, message.attributes);
        EXPECT_TRUE(holds(message.descriptor, message.data));
        ucp_am_data_release(receiver->worker, message.descriptor);
    }
}

// MPICH 4 does this, from an IOV.
TEST_P(Am, OlderCallsDeliverWholeMessages)
{
    handle_the_older_way(0);
    for (size_t size : TYPICAL_SIZES) {
        Bytes out = pattern(size, size);
        ucp_dt_iov_t iov[] = {{out.data(), size / 3}, {out.data() + size / 3, size - size / 3}};
        unsigned flags = size % 2 ? UCP_AM_SEND_REPLY : 0;
        EXPECT_OK(finish(ucp_am_send_nb(
            *ep, 0, iov, 2, ucp_dt_make_iov(), [](void *, ucs_status_t) {}, flags)));
        Message &message = next();
        EXPECT_TRUE(same(out, message.data));
        EXPECT_TRUE(flags == 0 || message.reply != nullptr);
        if (message.attributes & UCP_CB_PARAM_FLAG_DATA) {
            EXPECT_TRUE(holds(message.descriptor, out));
            ucp_am_data_release(receiver->worker, message.descriptor);
        }
    }
}

class Stream : public PairTest
{
protected:
    // Sends the bytes in pieces of all sizes.
    std::vector<Op *> send_pieces(const Bytes &out)
    {
        std::vector<Op *> sends;
        for (size_t offset = 0, size; offset < out.size(); offset += size) {
            size = piece(out.size() - offset);
            sends.push_back(&stream_send(*ep, {&out[offset], size}));
        }
        return sends;
    }

    size_t piece(size_t left)
    {
        size_t scale = size_t(1) << random() % 19;
        return std::min(left, 1 + random() % scale);
    }

    std::mt19937_64 random{test_seed()};
};
ON_TRANSPORTS(Stream);

TEST_P(Stream, PostedReceivesFillInOrder)
{
    Bytes out = pattern(3 * MiB, 1), in = blank(out.size());
    std::vector<Op *> receives;
    for (size_t offset = 0, size; offset < in.size(); offset += size) {
        size = piece(in.size() - offset);
        receives.push_back(&stream_recv(back(), {&in[offset], size}));
    }
    expect_all_ok(send_pieces(out));
    expect_all_ok(receives);
    EXPECT_TRUE(same(out, in));
}

TEST_P(Stream, ReceivesTakeWhatHasArrived)
{
    Bytes out = pattern(3 * MiB, 1), in = blank(out.size());
    back();
    std::vector<Op *> sends = send_pieces(out);
    for (size_t offset = 0, length = 0; offset < in.size(); offset += length) {
        void *data = random() % 2 ? ucp_stream_recv_data_nb(back(), &length) : nullptr;
        ASSERT_FALSE(UCS_PTR_IS_ERR(data));
        if (data != nullptr) {
            ASSERT_LE(length, in.size() - offset);
            memcpy(&in[offset], data, length);
            ucp_stream_data_release(back(), data);
        } else {
            Op &received = stream_recv(back(), {&in[offset], piece(in.size() - offset)}, 0);
            ASSERT_OK(received.wait());
            length = received.info.length;
        }
        ASSERT_GT(length, 0U);
    }
    expect_all_ok(sends);
    EXPECT_TRUE(same(out, in));
    size_t length;
    EXPECT_EQ(nullptr, ucp_stream_recv_data_nb(back(), &length));
}

TEST_P(Stream, WaitAllWaitsForTheLastByte)
{
    Bytes out = pattern(100, 1), in = blank(100);
    Op &received = stream_recv(back(), in);
    expect_all_ok({&stream_send(*ep, {out.data(), 99}), &stream_send(*ep, NOTHING), &flush(*ep)});
    settle();
    EXPECT_FALSE(received.done());
    expect_all_ok({&stream_send(*ep, {&out[99], 1}), &received});
    EXPECT_EQ(100U, received.info.length);
    EXPECT_TRUE(same(out, in));
}

TEST_P(Stream, PartialReceiveEndsOnAWholeElement)
{
    Bytes out = pattern(16, 1), in = blank(80);
    Op &received = stream_recv(back(), {in.data(), 10, ucp_dt_make_contig(8)}, 0);
    expect_all_ok({&stream_send(*ep, {out.data(), 3}), &flush(*ep)});
    settle();
    EXPECT_FALSE(received.done());
    expect_all_ok({&stream_send(*ep, {&out[3], 13}), &received});
    ASSERT_TRUE(received.info.length == 8 || received.info.length == 16);
    if (received.info.length == 8) {
        EXPECT_OK(stream_recv(back(), {&in[8], 8}).wait());
    }
    EXPECT_TRUE(holds(in.data(), out));
}

TEST_P(Stream, DataWaitsForTheEndpointToBeCreated)
{
    Bytes out = pattern(100, 1), in = blank(100), echo = blank(100);
    expect_all_ok({&stream_send(*ep, out), &flush(*ep)});
    EXPECT_OK(stream_recv(back(), in).wait());
    expect_all_ok({&stream_send(back(), in), &stream_recv(*ep, echo)});
    EXPECT_TRUE(same(out, echo));
}

TEST_P(Stream, PollNamesEndpointsWithData)
{
    Node other;
    Node &peer = has(OWN_WORKER) ? *sender : other;
    Bytes address = peer.address(), out = pattern(10, 1), in = blank(10);
    ucp_ep_params_t params = {};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_USER_DATA;
    params.address = reinterpret_cast<ucp_address_t *>(address.data());
    params.user_data = &other;
    back();
    Endpoint &reader = receiver->try_connect(params, UNHANDLED);
    Endpoint &writer = has(OWN_WORKER) ? reader : peer.connect(*receiver);
    ucp_stream_poll_ep_t ready[4];
    EXPECT_EQ(0, ucp_stream_worker_poll(receiver->worker, ready, 4, 0));
    for (int round = 0; round < 2; round++) {
        Op &sent = stream_send(writer, out);
        ssize_t count = 0;
        progress_until(
            [&] { return (count = ucp_stream_worker_poll(receiver->worker, ready, 4, 0)); },
            "a ready stream");
        ASSERT_EQ(1, count);
        EXPECT_EQ(reader.handle, ready[0].ep);
        EXPECT_EQ(&other, ready[0].user_data);
        expect_all_ok({&stream_recv(reader, in), &sent});
        EXPECT_TRUE(same(out, in));
        EXPECT_EQ(0, ucp_stream_worker_poll(receiver->worker, ready, 4, 0));
    }
}

TEST_P(Stream, CloseEndsPostedReceives)
{
    Bytes in = blank(100);
    Op &received = stream_recv(*ep, in);
    EXPECT_OK(ep->close().wait());
    EXPECT_EQ(UCS_ERR_CANCELED, received.wait());
}

TEST_P(Stream, OlderCalls)
{
    static size_t reported;
    Bytes out = pattern(50 * KiB, 1), in = blank(out.size());
    size_t length = reported = 0;
    void *request = ucp_stream_recv_nb(
        back(), in.data(), in.size(), BYTE,
        [](void *, ucs_status_t, size_t size) { reported = size; }, &length,
        UCP_STREAM_RECV_FLAG_WAITALL);
    ASSERT_TRUE(UCS_PTR_IS_PTR(request));
    EXPECT_EQ(UCS_INPROGRESS, ucp_stream_recv_request_test(request, &length));
    EXPECT_OK(finish(ucp_stream_send_nb(
        *ep, out.data(), out.size(), BYTE, [](void *, ucs_status_t) {}, 0)));
    progress_until([] { return reported != 0; }, "the callback");
    EXPECT_OK(ucp_stream_recv_request_test(request, &length));
    ucp_request_free(request);
    EXPECT_TRUE(length == out.size() && reported == out.size());
    EXPECT_TRUE(same(out, in));
}

} // namespace
