// Connection by socket address.
#include "ucp/fixture.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

namespace
{

// The receiver is the server, and the sender is its client.
class Listener : public PairTest
{
protected:
    void SetUp() override
    {
        Options options;
        options.worker.field_mask |= UCP_WORKER_PARAM_FIELD_CLIENT_ID;
        options.worker.client_id = CLIENT_ID;
        restart(options);
        address = loopback();
        ASSERT_OK(listen(handler_params(), &listener));
    }

    void TearDown() override
    {
        if (listener != nullptr)
            ucp_listener_destroy(listener);
        PairTest::TearDown();
    }

    static sockaddr_storage loopback()
    {
        sockaddr_storage storage = {};
        storage.ss_family = has(IPV6) ? AF_INET6 : AF_INET;
        if (has(IPV6))
            reinterpret_cast<sockaddr_in6 &>(storage).sin6_addr = in6addr_loopback;
        else
            reinterpret_cast<sockaddr_in &>(storage).sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        return storage;
    }

    static ucs_sock_addr_t as_param(const sockaddr_storage &storage)
    {
        return {reinterpret_cast<const sockaddr *>(&storage),
                socklen_t(has(IPV6) ? sizeof(sockaddr_in6) : sizeof(sockaddr_in))};
    }

    static bool equal(const sockaddr_storage &one, const sockaddr_storage &other)
    {
        // The padding of an IPv4 address is left out.
        return memcmp(&one, &other, has(IPV6) ? 24 : 8) == 0;
    }

    ucp_listener_params_t handler_params()
    {
        auto params = garbage<ucp_listener_params_t>();
        params.field_mask = UCP_LISTENER_PARAM_FIELD_CONN_HANDLER;
        params.conn_handler = {[](ucp_conn_request_h request, void *self) {
                                   static_cast<Listener *>(self)->on_request(request);
                               },
                               this};
        return params;
    }

    // Listens on `address`, and puts the port that was chosen there.
    ucs_status_t listen(ucp_listener_params_t params, ucp_listener_h *handle)
    {
        params.field_mask |= UCP_LISTENER_PARAM_FIELD_SOCK_ADDR;
        params.sockaddr = as_param(address);
        ucs_status_t status = ucp_listener_create(receiver->worker, &params, handle);
        if (status != UCS_OK)
            return status;
        auto attr = garbage<ucp_listener_attr_t>();
        attr.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR;
        status = ucp_listener_query(*handle, &attr);
        address = attr.sockaddr;
        return status;
    }

    void stop_listening()
    {
        ucp_listener_destroy(listener);
        listener = nullptr;
    }

    Endpoint &dial(Node &client, unsigned flags = 0)
    {
        auto params = garbage<ucp_ep_params_t>();
        params.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS;
        params.sockaddr = as_param(address);
        params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | flags;
        return client.try_connect(params, HANDLED);
    }

    ucp_conn_request_h next_request()
    {
        progress_until([&] { return !requests.empty(); }, "a connection request");
        ucp_conn_request_h request = requests.front();
        requests.pop_front();
        return request;
    }

    static Endpoint &accept(Node &server, ucp_conn_request_h request)
    {
        auto params = garbage<ucp_ep_params_t>();
        params.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST;
        params.conn_request = request;
        Endpoint &accepted = server.try_connect(params, HANDLED);
        require_ok(accepted.error, "ucp_ep_create");
        return accepted;
    }

    static void converse(ucp_ep_h client, ucp_ep_h server, uint64_t seed = 1)
    {
        Bytes out = pattern(20 * KiB, seed), in = blank(out.size()), echo = in;
        expect_all_ok({&stream_send(client, out), &stream_recv(server, in)});
        expect_all_ok({&stream_send(server, in), &stream_recv(client, echo)});
        EXPECT_TRUE(same(out, echo));
    }

    static constexpr uint64_t CLIENT_ID = 0xfedcba9876543210;
    sockaddr_storage address = {};
    ucp_listener_h listener = nullptr;
    std::list<ucp_conn_request_h> requests;
    std::function<void(ucp_conn_request_h)> on_request = [this](ucp_conn_request_h request) {
        requests.push_back(request);
    };
};
ON_TRANSPORTS(Listener, 0, OWN_WORKER);

TEST_P(Listener, ConnectionCarriesEverythingOverTheTransport)
{
    Endpoint &client = dial(*sender), &server = accept(*receiver, next_request());
    converse(client, server);
    for (size_t size : TYPICAL_SIZES) {
        exchange(client, *receiver, size);
        exchange(server, *sender, size);
    }
    Bytes memory = blank(100 * KiB), out = pattern(memory.size(), 1);
    Region region(*sender, memory.data(), memory.size());
    Remote remote(server, region.describe());
    expect_all_ok({&put(server, out, remote.base, remote.key), &flush(server)});
    EXPECT_TRUE(same(out, memory));
    expect_transport(client);
    expect_transport(server);
}

TEST_P(Listener, ClientMaySendBeforeItIsAccepted)
{
    Endpoint &client = dial(*sender);
    Bytes out = pattern(100 * KiB, 1), in = blank(out.size());
    std::vector<Op *> ops = {&stream_send(client, out), &tag_send(client, out, 1), &flush(client)};
    ucp_conn_request_h request = next_request();
    settle();
    ops.push_back(&stream_recv(accept(*receiver, request), in));
    recv_pattern(*receiver, out.size(), 1);
    expect_all_ok(ops);
    EXPECT_TRUE(same(out, in));
}

TEST_P(Listener, ServerAcceptsAndSpeaksFirstInTheCallback)
{
    Bytes out = pattern(100, 1), in = blank(100);
    Op *sent = nullptr;
    on_request = [&](ucp_conn_request_h request) {
        sent = &stream_send(accept(*receiver, request), out);
    };
    ASSERT_OK(stream_recv(dial(*sender), in).wait());
    EXPECT_OK(sent->wait());
    EXPECT_TRUE(same(out, in));
}

TEST_P(Listener, AnotherWorkerMayAccept)
{
    Node data_worker(*receiver, {});
    Endpoint &client = dial(*sender);
    converse(client, accept(data_worker, next_request()));
    exchange(client, data_worker);
}

TEST_P(Listener, WorkerMayDialItself)
{
    Endpoint &client = dial(*receiver);
    converse(client, accept(*receiver, next_request()));
}

TEST_P(Listener, ConnectionsOfOneClientStayApart)
{
    std::vector<std::pair<Endpoint *, Endpoint *>> pairs;
    for (int i = 0; i < 6; i++) {
        Endpoint &client = dial(*sender);
        pairs.emplace_back(&client, &accept(*receiver, next_request()));
    }
    stop_listening();
    for (size_t i = pairs.size(); i-- > 0;) {
        converse(*pairs[i].first, *pairs[i].second, i);
        EXPECT_OK(pairs[i].first->close().wait());
    }
}

// Workers are progressed only when their descriptors say so.
TEST_P(Listener, SleepingWorkersConnect)
{
    stop_listening();
    restart(Options().wakeup());
    address = loopback();
    ASSERT_OK(listen(handler_params(), &listener));
    Bytes out = pattern(100, 1), in = blank(100);
    Op *received = nullptr;
    on_request = [&](ucp_conn_request_h request) {
        received = &stream_recv(accept(*receiver, request), in);
    };
    Op &sent = stream_send(dial(*sender), out);
    ucp_worker_h workers[] = {sender->worker, receiver->worker};
    pollfd events[] = {{-1, POLLIN, POLLIN}, {-1, POLLIN, POLLIN}};
    for (int i = 0; i < 2; i++)
        ASSERT_OK(ucp_worker_get_efd(workers[i], &events[i].fd));
    while (true) {
        for (int i = 0; i < 2; i++)
            while (events[i].revents != 0 && (ucp_worker_progress(workers[i]) != 0 ||
                                              ucp_worker_arm(workers[i]) == UCS_ERR_BUSY))
                continue;
        if (sent.done() && received != nullptr && received->done())
            break;
        ASSERT_GT(poll(events, 2, DEADLINE_SECONDS * 1000), 0);
    }
    expect_all_ok({&sent, received});
    EXPECT_TRUE(same(out, in));
}

TEST_P(Listener, QueriesAgreeOnAddressesAndClientId)
{
    Endpoint &client = dial(*sender, UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID);
    ucp_conn_request_h request = next_request();
    auto who = garbage<ucp_conn_request_attr_t>();
    who.field_mask =
        UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR | UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID;
    ASSERT_OK(ucp_conn_request_query(request, &who));
    EXPECT_EQ(CLIENT_ID, who.client_id);
    Endpoint &server = accept(*receiver, request);
    converse(client, server);

    auto near = garbage<ucp_ep_attr_t>(), far = near;
    near.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR;
    far.field_mask = near.field_mask;
    ASSERT_OK(ucp_ep_query(client, &near));
    ASSERT_OK(ucp_ep_query(server, &far));
    EXPECT_TRUE(equal(address, near.remote_sockaddr) && equal(address, far.local_sockaddr));
    EXPECT_TRUE(equal(who.client_address, near.local_sockaddr));
    EXPECT_TRUE(equal(who.client_address, far.remote_sockaddr));
}

TEST_P(Listener, RejectedClientIsToldSo)
{
    Endpoint &client = dial(*sender);
    Op &sent = tag_send_sync(client, NOTHING, 1);
    EXPECT_OK(ucp_listener_reject(listener, next_request()));
    EXPECT_EQ(UCS_ERR_REJECTED, client.wait_for_error());
    EXPECT_LT(sent.wait(), UCS_OK);
    client.close(UCP_EP_CLOSE_FLAG_FORCE).wait();
    Endpoint &second = dial(*sender);
    converse(second, accept(*receiver, next_request()));
}

TEST_P(Listener, EitherSideSeesTheOtherClose)
{
    for (int variant = 0; variant < 4; variant++) {
        Endpoint &client = dial(*sender), &server = accept(*receiver, next_request());
        Endpoint &closer = variant & 1 ? client : server, &other = variant & 1 ? server : client;
        converse(client, server);
        Bytes in = blank(8);
        Op &received = stream_recv(other, in);
        EXPECT_OK(closer.close(variant & 2 ? UCP_EP_CLOSE_FLAG_FORCE : 0).wait());
        EXPECT_EQ(UCS_ERR_CONNECTION_RESET, other.wait_for_error());
        other.close(UCP_EP_CLOSE_FLAG_FORCE).wait();
        EXPECT_LT(received.wait(), UCS_OK);
    }
}

TEST_P(Listener, LastWordsArriveBeforeTheClose)
{
    Endpoint &client = dial(*sender), &server = accept(*receiver, next_request());
    Bytes out = pattern(MiB, 1), in = blank(MiB);
    expect_all_ok({&stream_recv(server, in), &stream_send(client, out), &client.close()});
    EXPECT_TRUE(same(out, in));
}

TEST_P(Listener, ClientMayLeaveBeforeItIsAccepted)
{
    Endpoint &client = dial(*sender);
    auto params = garbage<ucp_ep_params_t>();
    params.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST;
    params.conn_request = next_request();
    client.close(UCP_EP_CLOSE_FLAG_FORCE).wait();
    settle();
    EXPECT_LT(receiver->try_connect(params, HANDLED).wait_for_error(), UCS_OK);
}

TEST_P(Listener, DiallingAClosedPortFails)
{
    // Bound but not listening, so that no other program can take the port meanwhile.
    address = loopback();
    socklen_t length = as_param(address).addrlen;
    int holder = socket(address.ss_family, SOCK_STREAM, 0);
    ASSERT_EQ(0, bind(holder, as_param(address).addr, length));
    ASSERT_EQ(0, getsockname(holder, reinterpret_cast<sockaddr *>(&address), &length));
    EXPECT_LT(dial(*sender).wait_for_error(), UCS_OK);
    close(holder);
}

TEST_P(Listener, PortInUseIsBusy)
{
    ucp_listener_h second = nullptr;
    EXPECT_TRUE(
        one_line(stderr_of([&] { EXPECT_EQ(UCS_ERR_BUSY, listen(handler_params(), &second)); })));
}

TEST_P(Listener, ClientLearnsOfACloseBeforeItHasConnected)
{
    stderr_of([&] {
        Endpoint &client = dial(*sender);
        ucp_conn_request_h request = next_request();
        sender->paused = true;
        EXPECT_OK(accept(*receiver, request).close(UCP_EP_CLOSE_FLAG_FORCE).wait());
        sender->paused = false;
        EXPECT_NE(UCS_OK, client.wait_for_error());
    });
}

TEST_P(Listener, StrayConnectionsHarmNobody)
{
    std::vector<int> strays;
    stderr_of([&] {
        for (const std::string &text : {std::string("GET / HTTP/1.1\r\n\r\n"), std::string("\1"),
                                        std::string(), std::string(5000, '\xff')}) {
            int fd = strays.emplace_back(socket(address.ss_family, SOCK_STREAM, 0));
            ASSERT_EQ(0, connect(fd, as_param(address).addr, as_param(address).addrlen));
            ASSERT_EQ(ssize_t(text.size()), send(fd, text.data(), text.size(), MSG_NOSIGNAL));
        }
        settle();
        EXPECT_EQ(0U, requests.size());
        Endpoint &client = dial(*sender);
        converse(client, accept(*receiver, next_request()));
    });
    for (int fd : strays)
        close(fd);
}

TEST_P(Listener, OlderHandlerGetsAnEndpoint)
{
    stop_listening();
    address = loopback();
    ucp_ep_h server = nullptr;
    auto params = garbage<ucp_listener_params_t>();
    params.field_mask = UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER;
    params.accept_handler = {[](ucp_ep_h made, void *arg) { *static_cast<ucp_ep_h *>(arg) = made; },
                             &server};
    ASSERT_OK(listen(params, &listener));
    Endpoint &client = dial(*sender);
    progress_until([&] { return server != nullptr; }, "the handler");
    converse(client, server);
    EXPECT_OK(finish(ucp_ep_close_nb(server, UCP_EP_CLOSE_MODE_FLUSH)));
}

} // namespace
