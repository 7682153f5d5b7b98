// The life of requests, their callbacks, and the older forms of the tag calls.
#include "ucp/fixture.h"

#include <sanitizer/asan_interface.h>
#if __has_include(<valgrind/memcheck.h>)
#include <valgrind/memcheck.h>
#endif

#include <algorithm>
#include <map>

namespace
{

// The client's part of a request. Like Open MPI, it is set up once and trusted from then on.
struct Area {
    uint64_t stamp;
    int callbacks;
    bool release_in_callback;
    ucs_status_t status;
    ucp_tag_recv_info_t info;
    uint8_t filler[300];
};

class Request : public PairTest
{
protected:
    void SetUp() override
    {
        Options options;
        options.context.field_mask |= UCP_PARAM_FIELD_REQUEST_SIZE | UCP_PARAM_FIELD_REQUEST_INIT |
                                      UCP_PARAM_FIELD_REQUEST_CLEANUP;
        options.context.request_size = sizeof(Area);
        options.context.request_init = [](void *request) {
            auto *area = new (request) Area{};
            fill_pattern(area->filler, sizeof(area->filler), 1);
            EXPECT_TRUE(stamps.emplace(area, 0).second) << "request_init ran twice";
        };
        options.context.request_cleanup = [](void *request) {
            check(static_cast<Area *>(request));
            stamps.erase(static_cast<Area *>(request));
        };
        stamps.clear();
        restart(options);
    }

    void TearDown() override
    {
        PairTest::TearDown();
        EXPECT_EQ(0U, stamps.size()) << "request_init without request_cleanup";
    }

    static void check(Area *area)
    {
        require(stamps.count(area) == 1, "request_init for this request");
        EXPECT_EQ(stamps[area], area->stamp);
        EXPECT_TRUE(holds(area->filler, pattern(sizeof(area->filler), 1)));
    }

    // Takes over a request that a call has just returned.
    static Area *adopt(ucs_status_ptr_t request)
    {
        require(UCS_PTR_IS_PTR(request), "a request");
        auto *area = static_cast<Area *>(request);
        check(area);
        area->stamp = ++stamps[area];
        area->callbacks = 0;
        area->release_in_callback = false;
        return area;
    }

    static void on_sent(void *request, ucs_status_t status)
    {
        auto *area = static_cast<Area *>(request);
        area->callbacks++;
        area->status = status;
        total_callbacks++;
        if (area->release_in_callback)
            ucp_request_release(request);
    }

    static void on_received(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
    {
        static_cast<Area *>(request)->info = *info;
        on_sent(request, status);
    }

    static void wait_and_free(Area *area)
    {
        progress_until([=] { return area->callbacks > 0; }, "a callback");
        EXPECT_EQ(1, area->callbacks);
        EXPECT_OK(area->status);
        EXPECT_TRUE(ucp_request_is_completed(area));
        ucp_request_free(area);
    }

    Area *recv_nb(Bytes &in, ucp_tag_t tag)
    {
        return adopt(
            ucp_tag_recv_nb(receiver->worker, in.data(), in.size(), BYTE, tag, EXACT, on_received));
    }

    Area *send_sync_nb(const Bytes &out, ucp_tag_t tag)
    {
        return adopt(ucp_tag_send_sync_nb(*ep, out.data(), out.size(), BYTE, tag, on_sent));
    }

    // Lets go of a pending receive and a pending send; returns how many callbacks still ran.
    int callbacks_after(void (*let_go)(void *), size_t size)
    {
        Bytes out = pattern(size, 2), in = blank(size);
        int before = total_callbacks;
        let_go(recv_nb(in, 1));
        let_go(send_sync_nb(out, 2));
        send_pattern(*ep, size, 1);
        recv_pattern(*receiver, size, 2);
        exchange(*ep, *receiver);
        exchange(back(), *sender);
        EXPECT_OK(flush(*sender).wait());
        settle();
        EXPECT_TRUE(same(pattern(size, 1), in));
        return total_callbacks - before;
    }

    static inline std::map<Area *, uint64_t> stamps;
    static inline int total_callbacks;
};
ON_TRANSPORTS(Request);

TEST_P(Request, AreaSurvivesFreeAndReuse)
{
    Bytes out = pattern(8, 1), in = blank(8);
    for (int round = 0; round < 3; round++) {
        std::vector<Area *> areas;
        for (int i = 0; i < 300; i++)
            areas.insert(areas.end(), {send_sync_nb(out, 1), recv_nb(in, 1)});
        for (Area *area : areas) {
            EXPECT_EQ(0U, uintptr_t(area) % alignof(Area));
            wait_and_free(area);
        }
    }
}

TEST_P(Request, InitRunsPerObjectNotPerUse)
{
    Bytes in = blank(8);
    uint64_t most_uses = 0;
    for (int i = 0; i < 2000; i++) {
        Area *area = recv_nb(in, 1);
        most_uses = std::max(most_uses, area->stamp);
        ucp_request_cancel(receiver->worker, area);
        EXPECT_EQ(1, area->callbacks);
        EXPECT_EQ(UCS_ERR_CANCELED, ucp_request_check_status(area));
        ucp_request_free(area);
    }
    EXPECT_GT(most_uses, 1U);
}

TEST_P(Request, FreeSuppressesTheCallback)
{
    for (size_t size : TYPICAL_SIZES)
        EXPECT_EQ(0, callbacks_after(ucp_request_free, size)) << size;
}

TEST_P(Request, ReleaseKeepsTheCallback)
{
    for (size_t size : TYPICAL_SIZES)
        EXPECT_EQ(2, callbacks_after(ucp_request_release, size)) << size;
}

TEST_P(Request, ReleaseInsideTheCallback)
{
    auto arrange = [](void *request) { static_cast<Area *>(request)->release_in_callback = true; };
    for (size_t size : TYPICAL_SIZES)
        EXPECT_EQ(2, callbacks_after(arrange, size)) << size;
}

size_t library_part_of_request(const Node &node)
{
    auto attr = garbage<ucp_context_attr_t>();
    attr.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE;
    require_ok(ucp_context_query(node.context, &attr), "ucp_context_query");
    return attr.request_size;
}

// A memory checker would rightly report the client's error.
void excuse_use_after_free(const Node &node, void *request)
{
    const size_t size = library_part_of_request(node);
    [[maybe_unused]] char *start = static_cast<char *>(request) - size;
    ASAN_UNPOISON_MEMORY_REGION(start, size);
#ifdef VALGRIND_MAKE_MEM_DEFINED
    VALGRIND_MAKE_MEM_DEFINED(start, size);
#endif
}

// As MPICH 5 does. If the pool took the request twice, two operations would share it.
TEST_P(Request, ReleaseAfterReleasingInTheCallback)
{
    Bytes in = blank(8);
    Area *twice = recv_nb(in, 1);
    twice->release_in_callback = true;
    send_pattern(*ep, 8, 1);
    progress_until([&] { return twice->callbacks > 0; }, "the callback");
    excuse_use_after_free(*receiver, twice);
    ucp_request_release(twice);

    void *first = ucp_request_alloc(receiver->worker);
    void *second = ucp_request_alloc(receiver->worker);
    ASSERT_NE(first, second);
    ucp_request_free(first);
    ucp_request_free(second);
}

// A callback inside the call would be lost here, as it is in MPICH: adopt() resets the count.
TEST_P(Request, OlderCallsReportThroughTheArea)
{
    for (size_t size : TYPICAL_SIZES) {
        for (bool probed : {false, true}) {
            Bytes out = pattern(size, 1), in = blank(size);
            void *result = ucp_tag_send_nb(*ep, out.data(), size, BYTE, 9, on_sent);
            Area *sent = result == nullptr ? nullptr : adopt(result);
            ucp_tag_recv_info_t info = arrival(*receiver, 9);
            ucp_tag_message_h message = ucp_tag_probe_nb(receiver->worker, 9, EXACT, probed, &info);
            Area *received = !probed ? recv_nb(in, 9)
                                     : adopt(ucp_tag_msg_recv_nb(receiver->worker, in.data(), size,
                                                                 BYTE, message, on_received));
            progress_until([&] { return received->callbacks > 0; }, "the receive's callback");
            info = {};
            EXPECT_OK(ucp_tag_recv_request_test(received, &info));
            EXPECT_TRUE(info.sender_tag == 9 && received->info.sender_tag == 9);
            EXPECT_TRUE(info.length == size && received->info.length == size);
            EXPECT_TRUE(same(out, in));
            wait_and_free(received);
            if (sent != nullptr)
                wait_and_free(sent);
        }
    }
}

// MPI_Dist_graph_create is right only if MPICH empties its own queue first, which a poll shows.
TEST_P(Request, MpichsGraphProbeSeesAMessageOnlyAfterAPoll)
{
    const ucp_tag_t collective = 0x0011ULL << 48, from_rank_3 = 3ULL << 32;
    const ucp_tag_t any_rank = 0xffff0000cfffffff;
    auto sees = [&](ucp_tag_t tag, ucp_tag_t mask) {
        ucp_tag_recv_info_t info;
        return ucp_tag_probe_nb(receiver->worker, tag, mask, 0, &info) != nullptr;
    };
    for (ucp_tag_t tag :
         {collective | 26, collective | 27, collective | 28, (collective << 1) | 26}) {
        const bool withheld = tag == (collective | 26) || tag == (collective | 27);
        send_pattern(*ep, 8, tag | from_rank_3);
        arrival(*receiver, tag | from_rank_3);
        EXPECT_NE(withheld, sees(tag, any_rank));
        EXPECT_NE(withheld, sees(tag, any_rank));
        ucp_worker_progress(receiver->worker);
        EXPECT_TRUE(sees(tag, any_rank));
        recv_pattern(*receiver, 8, tag | from_rank_3);
    }
}

TEST_P(Request, QueryReportsTheStatus)
{
    Bytes in = blank(8);
    Area *area = recv_nb(in, 1);
    auto query = [&] {
        auto attr = garbage<ucp_request_attr_t>();
        attr.field_mask = UCP_REQUEST_ATTR_FIELD_STATUS | UCP_REQUEST_ATTR_FIELD_MEM_TYPE;
        EXPECT_OK(ucp_request_query(area, &attr));
        EXPECT_EQ(UCS_MEMORY_TYPE_HOST, attr.mem_type);
        return attr.status;
    };
    ucp_tag_recv_info_t info;
    EXPECT_EQ(UCS_INPROGRESS, query());
    EXPECT_EQ(UCS_INPROGRESS, ucp_request_test(area, &info));
    EXPECT_EQ(UCS_INPROGRESS, ucp_tag_recv_request_test(area, &info));
    EXPECT_FALSE(ucp_request_is_completed(area));
    send_pattern(*ep, 8, 1);
    progress_until([&] { return query() == UCS_OK; }, "the status to change");
    wait_and_free(area);
}

TEST_P(Request, DescriptionFitsTheBuffer)
{
    Bytes out = pattern(8, 1);
    Area *area = send_sync_nb(out, 1);
    for (size_t size : {size_t(5), KiB}) {
        std::vector<char> text(size, 'x');
        auto attr = garbage<ucp_request_attr_t>();
        attr.field_mask =
            UCP_REQUEST_ATTR_FIELD_INFO_STRING | UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE;
        attr.debug_string = text.data();
        attr.debug_string_size = size;
        EXPECT_OK(ucp_request_query(area, &attr));
        EXPECT_TRUE(text[0] != 0 && strnlen(text.data(), size) < size);
    }
    recv_pattern(*receiver, 8, 1);
    wait_and_free(area);
}

TEST_P(Request, AllocatedRequestHasAnArea)
{
    ucp_request_free(adopt(ucp_request_alloc(sender->worker)));
}

// Uninitialised memory for the library's part, with no client area behind it.
class OwnRequest
{
public:
    explicit OwnRequest(const Node &node)
    {
        memory = pattern(library_part_of_request(node), 99);
        param.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST;
        param.request = memory.data() + memory.size();
    }

    // The memory goes as soon as completion shows, so that a sanitizer catches any later use.
    ucs_status_t wait(ucp_tag_recv_info_t *info = nullptr)
    {
        ucs_status_t status;
        progress_until(
            [&] {
                status = info != nullptr ? ucp_request_test(param.request, info)
                                         : ucp_request_check_status(param.request);
                return status != UCS_INPROGRESS;
            },
            "the caller's request");
        memory = Bytes();
        return status;
    }

    ucs_status_t wait_if_pending(ucs_status_ptr_t result)
    {
        EXPECT_TRUE(!UCS_PTR_IS_PTR(result) || result == param.request);
        return UCS_PTR_IS_PTR(result) ? wait() : UCS_PTR_RAW_STATUS(result);
    }

    ucp_request_param_t param = garbage<ucp_request_param_t>();

private:
    Bytes memory;
};

// Like Open MPI, this ignores what the receive call returns.
TEST_P(Request, CallersRequestHoldsTheResultOfAReceive)
{
    for (size_t size : TYPICAL_SIZES) {
        for (int variant = 0; variant < 8; variant++) {
            bool queued = variant & 1, older = variant & 2, fits = size == 0 || (variant & 4);
            SCOPED_TRACE(testing::Message() << size << " bytes, variant " << variant);
            Bytes out = pattern(size, 1), in = blank(fits ? size : size - 1);
            Op &sent = tag_send(*ep, out, 0x42);
            if (queued)
                arrival(*receiver, 0x42);
            OwnRequest own(*receiver);
            if (older)
                ucp_tag_recv_nbr(receiver->worker, in.data(), in.size(), BYTE, 0, 0,
                                 own.param.request);
            else
                ucp_tag_recv_nbx(receiver->worker, in.data(), in.size(), 0, 0, &own.param);
            ucp_tag_recv_info_t info = {};
            EXPECT_EQ(fits ? UCS_OK : UCS_ERR_MESSAGE_TRUNCATED, own.wait(&info));
            EXPECT_EQ(0x42U, info.sender_tag);
            EXPECT_EQ(size, info.length);
            EXPECT_TRUE(!fits || same(out, in));
            EXPECT_OK(sent.wait());
        }
    }
}

TEST_P(Request, CallersRequestServesSends)
{
    for (size_t size : TYPICAL_SIZES) {
        Bytes out = pattern(size, 1), in[3] = {blank(size), blank(size), blank(size)};
        std::vector<Op *> receives;
        for (Bytes &buffer : in)
            receives.push_back(&tag_recv(*receiver, buffer, 1));
        OwnRequest plain(*sender), sync(*sender), older(*sender);
        EXPECT_OK(plain.wait_if_pending(ucp_tag_send_nbx(*ep, out.data(), size, 1, &plain.param)));
        EXPECT_OK(
            sync.wait_if_pending(ucp_tag_send_sync_nbx(*ep, out.data(), size, 1, &sync.param)));
        ucs_status_t status = ucp_tag_send_nbr(*ep, out.data(), size, BYTE, 1, older.param.request);
        EXPECT_OK(status == UCS_INPROGRESS ? older.wait() : status);
        expect_all_ok(receives);
        for (Bytes &buffer : in)
            EXPECT_TRUE(same(out, buffer));
    }
}

TEST_P(Request, CallersRequestServesRemoteAccess)
{
    Bytes memory = blank(100 * KiB), out = pattern(memory.size(), 1), in = memory;
    Region region(*receiver, memory.data(), memory.size());
    Remote remote(*ep, region.describe());
    OwnRequest write(*sender), flushing(*sender), read(*sender);
    EXPECT_OK(write.wait_if_pending(
        ucp_put_nbx(*ep, out.data(), out.size(), remote.base, remote.key, &write.param)));
    EXPECT_OK(flushing.wait_if_pending(ucp_ep_flush_nbx(*ep, &flushing.param)));
    EXPECT_OK(read.wait_if_pending(
        ucp_get_nbx(*ep, in.data(), in.size(), remote.base, remote.key, &read.param)));
    EXPECT_TRUE(same(out, in));
}

TEST_P(Request, NoImmediateCompletionGivesOneLaterCallback)
{
    for (size_t size : TYPICAL_SIZES) {
        Bytes out = pattern(size, 1), in = blank(size);
        Op &sent = tag_send(*ep, out, 1, AS_REQUEST);
        arrival(*receiver, 1);
        Op &received = tag_recv(*receiver, in, 1, EXACT, AS_REQUEST);
        expect_all_ok({&sent, &received});
        EXPECT_TRUE(sent.callbacks == 1 && received.callbacks == 1);
        EXPECT_TRUE(same(out, in));
    }
}

TEST_P(Request, ForcedImmediateCompletionSendsAllOrNothing)
{
    exchange(*ep, *receiver);
    for (size_t size : TYPICAL_SIZES) {
        Bytes out = pattern(size, 1);
        Op &sent = tag_send(*ep, out, 1, {UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL});
        ASSERT_TRUE(sent.status == UCS_OK || sent.status == UCS_ERR_NO_RESOURCE) << size;
        if (sent.status == UCS_OK)
            recv_pattern(*receiver, size, 1);
        exchange(*ep, *receiver);
        ucp_tag_recv_info_t info;
        EXPECT_EQ(nullptr, ucp_tag_probe_nb(receiver->worker, 0, 0, 0, &info));
    }
}

TEST_P(Request, CallbacksSendAndReceive)
{
    const size_t hops = 60;
    std::vector<Bytes> buffers(hops + 1, blank(TYPICAL_SIZES[4]));
    std::vector<Op *> sends;
    buffers[0] = pattern(TYPICAL_SIZES[4], 1);
    back();
    size_t arrived = 0;
    std::function<void(size_t)> hop = [&](size_t n) {
        size_t size = TYPICAL_SIZES[4 - n * 4 / hops];
        Op &received = tag_recv(n % 2 ? *sender : *receiver, buffers[n + 1], n, EXACT, AS_REQUEST);
        received.then([&, n] {
            if (++arrived < hops)
                hop(n + 1);
        });
        sends.push_back(&tag_send(n % 2 ? back() : *ep, {buffers[n].data(), size}, n));
    };
    hop(0);
    progress_until([&] { return arrived == hops; }, "the last hop");
    expect_all_ok(sends);
    EXPECT_TRUE(holds(buffers[hops].data(), pattern(TYPICAL_SIZES[1], 1)));
}

TEST_P(Request, CallbacksCancelOtherReceives)
{
    Op &first = tag_recv(*receiver, NOTHING, 1), &second = tag_recv(*receiver, NOTHING, 1);
    Op &third = tag_recv(*receiver, NOTHING, 0, 0), *replacement = nullptr;
    first.then([&] { ucp_request_cancel(receiver->worker, second.request); });
    second.then([&] { ucp_request_cancel(receiver->worker, third.request); });
    third.then([&] { replacement = &tag_recv(*receiver, NOTHING, 2); });
    expect_all_ok({&tag_send(*ep, NOTHING, 1), &first});
    EXPECT_EQ(UCS_ERR_CANCELED, second.status);
    ASSERT_EQ(UCS_ERR_CANCELED, third.status);
    expect_all_ok({&tag_send(*ep, NOTHING, 2), replacement});
}

TEST_P(Request, WorkersDieWithRequestsOutstanding)
{
    Bytes out = pattern(MiB, 1), in = blank(MiB);
    for (size_t size : TYPICAL_SIZES) {
        tag_send(*ep, {out.data(), size}, 1);
        tag_send_sync(*ep, {out.data(), size}, 1);
    }
    tag_recv(*receiver, in, 2);
    tag_recv(*receiver, in, 2, 0xf);
    exchange(*ep, *receiver);
    for (int i = 0; i < 300; i++)
        tag_send(*ep, {out.data(), 4 * KiB}, 3);
    stop();
    EXPECT_TRUE(same(blank(MiB), in));
}

} // namespace
