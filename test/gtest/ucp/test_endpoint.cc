// Addresses, endpoints, and the ways to close them.
#include "ucp/fixture.h"

#include <algorithm>
#include <deque>
#include <random>
#include <sstream>
#include <utility>

namespace
{

class Ep : public PairTest
{
};
ON_TRANSPORTS(Ep);

TEST_P(Ep, UsesTheNamedTransport)
{
    Bytes memory(MiB), out = pattern(MiB, 1);
    Region region(*receiver, memory.data(), MiB);
    Remote remote(*ep, region.describe());
    exchange(*ep, *receiver, MiB);
    expect_all_ok({&put(*ep, out, remote.base, remote.key), &flush(*ep)});
    std::vector<std::string> names = ep->transports();
    EXPECT_NE(0, std::count(names.begin(), names.end(), GetParam().reported));
}

TEST_P(Ep, AddressSuitsMpich)
{
    ucp_address_t *address = nullptr;
    size_t length = 0;
    ASSERT_OK(ucp_worker_get_address(receiver->worker, &address, &length));
    EXPECT_LE(length, 118U) << "too long for a port name";
    Bytes padded(4096);
    memcpy(padded.data(), address, padded.size());
    ucp_worker_release_address(receiver->worker, address);

    // The bytes are the identity of the process.
    exchange(sender->connect(padded), *receiver);
    EXPECT_TRUE(same(slice(padded, 0, length), receiver->address()));
    EXPECT_FALSE(same(Node(*receiver, {}).address(), receiver->address()));
}

TEST_P(Ep, AddressNamesItsWorker)
{
    auto uid = [](Bytes address) {
        ucp_worker_address_attr_t attr = {UCP_WORKER_ADDRESS_ATTR_FIELD_UID, 0};
        EXPECT_OK(
            ucp_worker_address_query(reinterpret_cast<ucp_address_t *>(address.data()), &attr));
        return attr.worker_uid;
    };
    EXPECT_EQ(uid(sender->address()), uid(sender->address()));
    EXPECT_NE(uid(sender->address()), uid(Node().address()));
}

TEST_P(Ep, WorkerReachesItself)
{
    Endpoint &own = sender->connect(*sender);
    for (size_t size : TYPICAL_SIZES)
        exchange(own, *sender, size);
    EXPECT_OK(own.close().wait());
}

TEST_P(Ep, ManyEndpointsToOnePeer)
{
    std::vector<Endpoint *> eps;
    size_t descriptors = open_descriptors();
    for (int i = 0; i < 200; i++)
        eps.push_back(&sender->connect(*receiver));
    EXPECT_EQ(descriptors, open_descriptors()) << "an unused endpoint holds a descriptor";
    for (size_t i = 0; i < eps.size(); i++) {
        if (i % 20 == 0)
            exchange(*eps[i], *receiver);
        EXPECT_OK(eps[i]->close().wait());
    }
}

TEST_P(Ep, QueryTouchesOnlyWhatIsAsked)
{
    Bytes address = receiver->address();
    auto params = garbage<ucp_ep_params_t>();
    params.field_mask =
        UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_NAME | UCP_EP_PARAM_FIELD_USER_DATA;
    params.address = reinterpret_cast<ucp_address_t *>(address.data());
    params.name = "to-the-peer";
    params.user_data = &address;
    Endpoint &named = sender->try_connect(params, UNHANDLED);

    auto attr = garbage<ucp_ep_attr_t>(), before = attr;
    attr.field_mask = UCP_EP_ATTR_FIELD_NAME;
    ASSERT_OK(ucp_ep_query(named, &attr));
    EXPECT_STREQ("to-the-peer", attr.name);
    EXPECT_EQ(before.user_data, attr.user_data);
    EXPECT_EQ(before.transports.num_entries, attr.transports.num_entries);
    EXPECT_EQ(before.local_sockaddr.ss_family, attr.local_sockaddr.ss_family);
    attr.field_mask = UCP_EP_ATTR_FIELD_USER_DATA;
    ASSERT_OK(ucp_ep_query(named, &attr));
    EXPECT_EQ(&address, attr.user_data);
}

TEST_P(Ep, EstimatesGrowWithSize)
{
    auto estimate = [&](size_t size) {
        ucp_ep_evaluate_perf_param_t param = {UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, size};
        ucp_ep_evaluate_perf_attr_t attr = {UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME, 0};
        EXPECT_OK(ucp_ep_evaluate_perf(*ep, &param, &attr));
        return attr.estimated_time;
    };
    EXPECT_GT(estimate(0), 0) << "UCC divides by it";
    EXPECT_GT(estimate(64 * MiB), estimate(8));
}

TEST_P(Ep, PrintCallsNameTheTransport)
{
    exchange(*ep, *receiver, MiB);
    EXPECT_NE(std::string::npos, printed_by([&](FILE *out) {
                                     ucp_ep_print_info(*ep, out);
                                 }).find(ep->transports().at(0)));
    EXPECT_NE("", printed_by([&](FILE *out) { ucp_worker_print_info(sender->worker, out); }));
    EXPECT_NE("", printed_by([&](FILE *out) { ucp_mem_print_info("1m", sender->context, out); }));

    // Open MPI reads these lines to decide whether to use the library.
    std::istringstream lines(
        printed_by([&](FILE *out) { ucp_context_print_info(sender->context, out); }));
    bool listed = false;
    for (std::string line; std::getline(lines, line);) {
        char transport[128], device[128];
        if (line.size() < 127 &&
            sscanf(line.c_str(), "# resource %*d : md %*d dev %*d flags -- %127[^/ ]/%127[^/ ]",
                   transport, device) == 2)
            listed |= strcmp(transport, GetParam().reported) == 0;
    }
    EXPECT_TRUE(listed) << lines.str();
}

TEST_P(Ep, CloseDeliversWhatWasPosted)
{
    Bytes out = pattern(TYPICAL_SIZES[4], 1);
    std::vector<Bytes> in;
    std::vector<Op *> ops;
    for (size_t i = 0; i < 1000; i++) {
        in.push_back(blank(i % 200 < 5 ? TYPICAL_SIZES[i % 5] : 3000));
        ops.push_back(&tag_recv(*receiver, in.back(), i));
        ops.push_back(&tag_send(*ep, {out.data(), in.back().size()}, i));
    }
    EXPECT_OK(ep->close().wait());
    expect_all_ok(ops);
    for (const Bytes &buffer : in)
        ASSERT_TRUE(holds(out.data(), buffer));
}

// Whoever sees one of these end may free what the earlier callbacks use.
TEST_P(Ep, FlushAndCloseEndAfterEarlierCallbacks)
{
    const ucp_request_param_t plain = {};
    const std::function<ucs_status_ptr_t()> calls[] = {
        [&] { return ucp_ep_flush_nbx(*ep, &plain); },
        [&] { return ucp_worker_flush_nbx(sender->worker, &plain); },
        [&] { return ucp_ep_close_nbx(std::exchange(ep->handle, nullptr), &plain); }};
    Bytes out = pattern(8, 1);
    Region region(*receiver, nullptr, out.size());
    Remote remote(*ep, region.describe());
    exchange(*ep, *receiver);
    for (const auto &call : calls) {
        Op &written = put(*ep, out, remote.base, remote.key, AS_REQUEST);
        EXPECT_OK(finish(call()));
        EXPECT_TRUE(written.done());
        EXPECT_OK(written.wait());
    }
}

TEST_P(Ep, CloseFlushesRemoteWrites)
{
    Bytes memory = blank(MiB), out = pattern(MiB, 1);
    Region region(*receiver, memory.data(), MiB);
    Remote remote(*ep, region.describe());
    Op &written = put(*ep, out, remote.base, remote.key);
    EXPECT_OK(ep->close().wait());
    EXPECT_TRUE(same(out, memory));
    EXPECT_OK(written.wait());
}

// The two sides are still taking the link down when the close has ended.
TEST_P(Ep, WorkerFlushSucceedsAfterAClose)
{
    Bytes memory(8), out = pattern(8, 1);
    Region region(*receiver, memory.data(), 8);
    for (int delay = 0; delay < 24; delay++) {
        Endpoint &link = sender->connect(*receiver);
        Remote remote(link, region.describe());
        expect_all_ok({&put(link, out, remote.base, remote.key), &link.close()});
        for (int i = 0; i < delay % 4; i++)
            ucp_worker_progress((delay / 4 + i) % 2 ? sender->worker : receiver->worker);
        EXPECT_OK(flush(*sender).wait());
    }
}

TEST_P(Ep, CloseFromACallback)
{
    Op *closed = nullptr;
    tag_send_sync(*ep, NOTHING, 1).then([&] { closed = &ep->close(); });
    recv_pattern(*receiver, 0, 1);
    progress_until([&] { return closed != nullptr; }, "the callback");
    EXPECT_OK(closed->wait());
}

TEST_P(Ep, OlderWaysToClose)
{
    restart(Options().threads(UCS_THREAD_MODE_SERIALIZED));
    for (int way = 0; way < 4; way++) {
        Endpoint &link = sender->connect(*receiver, way == 2 ? HANDLED : UNHANDLED);
        exchange(link, *receiver);
        if (way == 3) {
            Served served(*receiver, *sender);
            ucp_ep_destroy(link);
        } else {
            EXPECT_OK(finish(way == 0 ? ucp_disconnect_nb(link)
                                      : ucp_ep_close_nb(link, way == 1 ? UCP_EP_CLOSE_MODE_FLUSH
                                                                       : UCP_EP_CLOSE_MODE_FORCE)));
        }
    }
}

TEST_P(Ep, ModifyReplacesTheUserData)
{
    auto params = garbage<ucp_ep_params_t>();
    params.field_mask = UCP_EP_PARAM_FIELD_USER_DATA;
    params.user_data = &params;
    EXPECT_OK(finish(ucp_ep_modify_nb(*ep, &params)));
    auto attr = garbage<ucp_ep_attr_t>();
    attr.field_mask = UCP_EP_ATTR_FIELD_USER_DATA;
    EXPECT_OK(ucp_ep_query(*ep, &attr));
    EXPECT_EQ(&params, attr.user_data);
}

// Each buffer is freed as its request ends, so that a sanitizer catches any later use.
TEST_P(Ep, ForcedCloseEndsEveryRequestOnce)
{
    for (bool connected : {false, true}) {
        Endpoint &link = sender->connect(*receiver, HANDLED);
        if (connected)
            exchange(link, *receiver);
        Bytes memory(MiB);
        Region region(*receiver, memory.data(), MiB);
        Remote remote(link, region.describe());
        receiver->paused = !has(OWN_WORKER);
        std::list<Bytes> buffers;
        std::vector<Op *> ops;
        for (size_t i = 0; i < 600; i++) {
            Bytes &buffer = buffers.emplace_back(i < 25 ? TYPICAL_SIZES[i / 5] + 1 : 3000);
            Op &op = i % 5 == 0   ? tag_send(link, buffer, 1)
                     : i % 5 == 1 ? tag_send_sync(link, buffer, 1)
                     : i % 5 == 2 ? put(link, buffer, remote.base, remote.key)
                     : i % 5 == 3 ? get(link, buffer, remote.base, remote.key)
                                  : stream_recv(link, buffer);
            op.then([&buffer] { buffer = Bytes(); });
            ops.push_back(&op);
        }
        ops.push_back(&flush(link));
        progress_all();
        EXPECT_OK(link.close(UCP_EP_CLOSE_FLAG_FORCE).wait());
        for (Op *op : ops)
            ASSERT_TRUE(op->wait() == UCS_OK || op->status == UCS_ERR_CANCELED) << op->status;
        EXPECT_EQ(UCS_ERR_CANCELED, ops[1]->status) << "nothing has matched it";
        receiver->paused = false;
        stderr_of([&] { progress_for(0.02); });
        EXPECT_EQ(0, link.errors);
    }
}

// The receiver learns of the message before the close, and asks for its data afterwards.
TEST_P(Ep, ForcedCloseWithdrawsTheSendBuffer)
{
    Endpoint &link = sender->connect(*receiver, HANDLED);
    Bytes out = pattern(MiB, 1), in = blank(MiB);
    Op &sent = tag_send(link, out, 1);
    arrival(*receiver, 1);
    link.close(UCP_EP_CLOSE_FLAG_FORCE).wait();
    sent.wait();
    fill_pattern(out.data(), MiB, 2);
    stderr_of([&] {
        Op &received = tag_recv(*receiver, in, 1);
        settle();
        if (!received.done())
            ucp_request_cancel(receiver->worker, received.request);
        EXPECT_TRUE(received.wait() != UCS_OK || same(pattern(MiB, 1), in));
    });
}

TEST_P(Ep, NothingIsLeftOpen)
{
    exchange(*ep, *receiver);
    stop();
    size_t before = open_descriptors();
    restart(Options().wakeup());
    exchange(*ep, *receiver, MiB);
    exchange(back(), *sender);
    stop();
    EXPECT_EQ(before, open_descriptors());
}

TEST_P(Ep, MalformedAddressIsRefused)
{
    for (uint8_t filler : {0x00, 0x41, 0xff}) {
        std::string log = stderr_of(
            [&] { EXPECT_LT(sender->try_connect(Bytes(4096, filler), UNHANDLED).error, UCS_OK); });
        EXPECT_TRUE(one_line(log, "address"));
    }
    stderr_of([&] {
        EXPECT_EQ(UCS_ERR_INVALID_PARAM, sender->try_connect(ucp_ep_params_t{}, UNHANDLED).error);
    });
}

// The error may come from the creation or from the first use.
TEST_P(Ep, StaleAddressIsAnError)
{
    Bytes stale = Node().address();
    Node successor;
    std::string log = stderr_of([&] {
        Endpoint &link = sender->try_connect(stale, UNHANDLED);
        if (link.handle != nullptr) {
            EXPECT_LT(tag_send_sync(link, NOTHING, 1).wait(), UCS_OK);
            link.close().wait();
        }
    });
    EXPECT_TRUE(one_line(log));
    ucp_tag_recv_info_t info;
    EXPECT_EQ(nullptr, ucp_tag_probe_nb(successor.worker, 0, 0, 0, &info));
}

class TwoWorkers : public PairTest
{
};
ON_TRANSPORTS(TwoWorkers, 0, OWN_WORKER);

TEST_P(TwoWorkers, AllPairsOnOneContext)
{
    std::list<Node> group;
    for (int i = 0; i < 4; i++)
        group.emplace_back(*sender, Options());
    for (Node &from : group)
        for (Node &to : group)
            exchange(from.connect(to), to, 20 * KiB);
}

// Both sides dial at once, and the library may settle on one link at any point of the traffic.
TEST_P(TwoWorkers, OrderHoldsWhileBothConnect)
{
    const size_t count = 60;
    std::mt19937 random(test_seed());
    for (int round = 0; round < 12; round++) {
        restart();
        Node *nodes[] = {sender, receiver};
        Endpoint *eps[] = {ep, &back()};
        std::deque<Bytes> out, in;
        std::vector<Op *> ops;
        for (size_t i = 0; i < count; i++) {
            size_t size = TYPICAL_SIZES[1 + random() % (random() % 10 ? 2 : 4)];
            ops.push_back(&tag_send(*eps[i % 2], out.emplace_back(pattern(size, i)), 1));
            ops.push_back(&tag_recv(*nodes[1 - i % 2], in.emplace_back(blank(size)), 1));
            for (unsigned turns = i == 0 ? 0 : random() % (round + 1); turns > 0; turns--)
                ucp_worker_progress(nodes[random() % 2]->worker);
        }
        expect_all_ok(ops);
        ASSERT_TRUE(out == in) << "round " << round;
    }
}

TEST_P(TwoWorkers, ClosingOneDirectionLeavesTheOther)
{
    for (int round = 0; round < 5; round++) {
        exchange(*ep, *receiver);
        exchange(back(), *sender);
        EXPECT_OK(ep->close().wait());
        exchange(back(), *sender, 100 * KiB);
        ep = &sender->connect(*receiver);
    }
}

TEST_P(TwoWorkers, CloseSucceedsAfterThePeerHasGone)
{
    for (int variant = 0; variant < 4; variant++) {
        bool used = variant & 1, noticed = variant & 2;
        auto peer = std::make_unique<Node>();
        Endpoint &out = sender->connect(*peer), &in = peer->connect(*sender);
        if (used) {
            exchange(in, *sender);
            exchange(out, *peer);
        }
        EXPECT_EQ("", stderr_of([&] {
                      EXPECT_OK(in.close().wait());
                      peer.reset();
                      if (noticed)
                          settle();
                      EXPECT_OK(finish(ucp_disconnect_nb(out))) << "variant " << variant;
                  }));
    }
}

TEST_P(TwoWorkers, MessagesOutliveTheirSender)
{
    {
        Node peer;
        Endpoint &link = peer.connect(*receiver);
        for (ucp_tag_t tag = 0; tag < 20; tag++)
            send_pattern(link, 8, tag);
        EXPECT_OK(link.close().wait());
    }
    settle();
    for (ucp_tag_t tag = 20; tag-- > 0;)
        recv_pattern(*receiver, 8, tag);
}

TEST_P(TwoWorkers, UserDataReplacesTheArgumentOfTheErrorHandler)
{
    static void *argument;
    auto peer = std::make_unique<Node>();
    Endpoint &link = sender->connect(*peer, HANDLED);
    auto params = garbage<ucp_ep_params_t>();
    params.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLER | UCP_EP_PARAM_FIELD_USER_DATA;
    params.err_handler = {[](void *arg, ucp_ep_h, ucs_status_t) { argument = arg; }, &link};
    params.user_data = &params;
    argument = nullptr;
    EXPECT_OK(finish(ucp_ep_modify_nb(link, &params)));
    Op &sent = tag_send_sync(link, NOTHING, 1);
    arrival(*peer, 1);
    peer.reset();
    progress_until([] { return argument != nullptr; }, "the error handler");
    EXPECT_EQ(&params, argument);
    EXPECT_LT(sent.wait(), UCS_OK);
    link.close(UCP_EP_CLOSE_FLAG_FORCE).wait();
}

// With its link full, a forced close cannot say goodbye, and looks to the peer like a death.
TEST_P(TwoWorkers, StreamsPairAgainAfterAForcedClose)
{
    Node one, other;
    Endpoint &first = one.connect(other, HANDLED), &second = other.connect(one, HANDLED);
    exchange(first, other);
    Bytes out = pattern(64 * KiB, 1), in = blank(8);
    other.paused = true;
    while (stream_send(first, out).done())
        continue;
    first.close(UCP_EP_CLOSE_FLAG_FORCE).wait();
    other.paused = false;
    stderr_of([&] { second.wait_for_error(); });
    second.close(UCP_EP_CLOSE_FLAG_FORCE).wait();
    EXPECT_OK(stream_send(one.connect(other), {out.data(), in.size()}).wait());
    EXPECT_OK(stream_recv(other.connect(one), in).wait());
    EXPECT_TRUE(holds(out.data(), in));
}

TEST_P(TwoWorkers, DestroyedPeerIsAnError)
{
    auto peer = std::make_unique<Node>();
    Endpoint &link = sender->connect(*peer, HANDLED);
    Op &sent = tag_send_sync(link, NOTHING, 1);
    arrival(*peer, 1);
    Op *closed = nullptr;
    link.on_error = [&] { closed = &link.close(UCP_EP_CLOSE_FLAG_FORCE); };
    peer.reset();
    link.wait_for_error();
    EXPECT_LT(sent.wait(), UCS_OK);
    closed->wait();
}

} // namespace
