// Workers, endpoints and operations for tests of the public UCP interface. Every operation made
// here is checked against the rules on callbacks, whatever else its test is about.
#pragma once

#include "common/transports.h"
#include "ucp/api/ucp.h"

#include <atomic>
#include <list>
#include <memory>
#include <thread>

#define EXPECT_OK(status) EXPECT_EQ(UCS_OK, (status))
#define ASSERT_OK(status) ASSERT_EQ(UCS_OK, (status))

void PrintTo(ucs_status_t status, std::ostream *out);
void require_ok(ucs_status_t status, const char *call);

constexpr ucp_tag_t EXACT = ~ucp_tag_t(0);
constexpr ucp_datatype_t BYTE = ucp_dt_make_contig(1);
constexpr uint64_t ALL_FEATURES = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 |
                                  UCP_FEATURE_AMO64 | UCP_FEATURE_AM | UCP_FEATURE_STREAM;

// One size for each way that a library is likely to move a message.
constexpr size_t TYPICAL_SIZES[] = {0, 8, 700, 20 * KiB + 1, 600 * KiB + 3};

// The buffer of an operation.
struct Data {
    Data(const void *buffer, size_t count, ucp_datatype_t type = BYTE);
    Data(const Bytes &bytes);
    Data(Bytes &&) = delete;

    void *buffer;
    size_t count;
    ucp_datatype_t type;
};

const Data NOTHING(nullptr, 0);

// The less usual parameters of an operation.
struct Extra {
    uint32_t attributes = 0;
    uint32_t flags = 0;
    ucp_mem_h memh = nullptr;
    ucs_memory_type_t memory_type = UCS_MEMORY_TYPE_HOST;
};

const Extra AS_REQUEST = {UCP_OP_ATTR_FLAG_NO_IMM_CMPL};

// One operation, from its posting to the end of the test. Its callback frees the request.
struct Op {
    // Fills `param` for a call that takes a send callback. Pass the call's result to posted().
    static Op &prepare(const Data &data = NOTHING, const Extra &extra = {});
    Op &posted(ucs_status_ptr_t result);
    void complete(void *completed, ucs_status_t result);
    // Runs the action inside the callback, or now if the operation has ended.
    void then(const std::function<void()> &action);
    bool done() const;
    // Progresses every worker until the operation ends.
    ucs_status_t wait() const;

    ucp_request_param_t param = garbage<ucp_request_param_t>();
    void *request = nullptr;
    ucs_status_t status = UCS_INPROGRESS;
    ucp_tag_recv_info_t info = {}; // Stream and AM receives fill in the length alone.
    int callbacks = 0;

private:
    bool posting = true;
    std::function<void()> next;
};

struct Endpoint {
    operator ucp_ep_h() const;
    std::vector<std::string> transports() const;
    Op &close(uint32_t flags = 0);
    ucs_status_t wait_for_error() const;

    ucp_ep_h handle = nullptr;
    int errors = 0;
    ucs_status_t error = UCS_OK;
    std::function<void()> on_error;
};

struct Options {
    Options &threads(ucs_thread_mode_t mode);
    Options &wakeup();

    ucp_params_t context = default_context();
    ucp_worker_params_t worker = default_worker();

    static ucp_params_t default_context();
    static ucp_worker_params_t default_worker();
};

enum Errors {
    UNHANDLED,
    HANDLED
};

// A worker. While it lives and is not paused, every wait progresses it.
class Node
{
public:
    explicit Node(const Options &options = {}, const ucp_config_t *config = nullptr);
    // Another worker on the context of the first, which must outlive it.
    Node(Node &first, const Options &options);
    Node(const Node &) = delete;
    ~Node();

    // The address, followed by nothing that could be read.
    Bytes address(uint32_t flags = 0) const;
    Endpoint &connect(const Node &peer, Errors errors = UNHANDLED);
    Endpoint &connect(const Bytes &address, Errors errors = UNHANDLED);
    // If the call fails, the endpoint has no handle, and holds the status as its error.
    Endpoint &try_connect(const Bytes &address, Errors errors);
    Endpoint &try_connect(ucp_ep_params_t params, Errors errors);

    ucp_context_h context = nullptr;
    ucp_worker_h worker = nullptr;
    bool paused = false;

private:
    void create_worker(const Options &options);

    bool owns_context = false;
    std::list<Endpoint> endpoints;
};

void progress_all();
void progress_until(const std::function<bool()> &done, const char *what);
void progress_for(double seconds);
// Gives something that must not happen a chance to happen.
void settle();
// Waits for the result of a call that was given no callback, and frees its request.
ucs_status_t finish(ucs_status_ptr_t result);
void expect_all_ok(const std::vector<Op *> &ops);
// Receives from the side channel, progressing meanwhile.
Bytes hear(const Channel &channel);

Op &tag_send(ucp_ep_h ep, const Data &data, ucp_tag_t tag, const Extra &extra = {});
Op &tag_send_sync(ucp_ep_h ep, const Data &data, ucp_tag_t tag);
Op &tag_recv(Node &node, const Data &data, ucp_tag_t tag, ucp_tag_t mask = EXACT,
             const Extra &extra = {});
Op &tag_recv(Node &node, const Data &data, ucp_tag_message_h message);
Op &am_send(ucp_ep_h ep, unsigned id, const Bytes &header, const Data &data, uint32_t flags = 0);
Op &am_recv(Node &node, void *descriptor, const Data &data);
// Sets a handler that keeps the descriptor of each message, for am_recv.
void keep_active_messages(Node &node, unsigned id, void **latest);
Op &stream_send(ucp_ep_h ep, const Data &data);
Op &stream_recv(ucp_ep_h ep, const Data &data, uint32_t flags = UCP_STREAM_RECV_FLAG_WAITALL);
Op &put(ucp_ep_h ep, const Data &data, uint64_t address, ucp_rkey_h key, const Extra &extra = {});
Op &get(ucp_ep_h ep, const Data &data, uint64_t address, ucp_rkey_h key, const Extra &extra = {});
// Fetches unless the result is null.
Op &atomic(ucp_ep_h ep, ucp_atomic_op_t opcode, const void *operand, size_t width, void *result,
           uint64_t address, ucp_rkey_h key);
Op &flush(ucp_ep_h ep);
Op &flush(Node &node);

// Waits until a message with this tag is queued at the node.
ucp_tag_recv_info_t arrival(Node &node, ucp_tag_t tag);
// Sends one message and checks what arrives.
void exchange(ucp_ep_h ep, Node &receiver, size_t size = 8);
// The two halves of that, for peers in different processes. The tag seeds the data.
void send_pattern(ucp_ep_h ep, size_t size, ucp_tag_t tag);
void recv_pattern(Node &node, size_t size, ucp_tag_t tag);

// Mapped memory. With no address, the library allocates it.
class Region
{
public:
    Region(Node &owner, void *address, size_t length, unsigned flags = 0, unsigned rights = 0);
    Region(const Region &) = delete;
    ~Region();
    uint64_t at(size_t offset = 0) const;
    // The address of the memory, and then its packed key.
    Bytes describe() const;

    ucp_mem_h memh = nullptr;
    uint8_t *memory = nullptr;

private:
    ucp_context_h context;
};

// A region as its peer sees it.
struct Remote {
    Remote(ucp_ep_h ep, const Bytes &description);
    Remote(const Remote &) = delete;
    ~Remote();

    uint64_t base = 0;
    ucp_rkey_h key = nullptr;
    ucs_status_t status; // Of unpacking the key.
};

// Progresses a node in a thread of its own, so that its peer can make a blocking call.
class Served
{
public:
    Served(Node &server, const Node &client);
    ~Served();

private:
    Node &server;
    std::atomic<bool> stop{false};
    std::thread thread;
};

// Selects the transport, and starts nothing.
class TransportTest : public testing::TestWithParam<Transport>
{
protected:
    TransportTest();
    ~TransportTest() override;
    static bool has(Trait trait);
    // Fails if the endpoint uses a transport that the test's name does not stand for.
    static void expect_transport(const Endpoint &ep);

    ScopedEnv env;
};

// A sender and a receiver on separate contexts. Over self they are one worker.
class PairTest : public TransportTest
{
protected:
    void SetUp() override;
    void TearDown() override;
    void restart(const Options &options = {});
    void stop();
    // The endpoint from the receiver to the sender, made on first use.
    Endpoint &back();

    Node *sender = nullptr, *receiver = nullptr;
    Endpoint *ep = nullptr;

private:
    std::unique_ptr<Node> nodes[2];
    Endpoint *reverse = nullptr;
};
