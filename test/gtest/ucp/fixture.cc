#include "ucp/fixture.h"

#include <algorithm>
#include <mutex>
#include <stdexcept>
#include <unistd.h>

// Any thread may create a node, but only one at a time may use the waits that progress them all.
static std::mutex live_nodes_lock;
static std::list<Node *> live_nodes;
// Operations outlive their test's stack, so that a second or late callback is caught.
static std::list<Op> operations;

void PrintTo(ucs_status_t status, std::ostream *out)
{
    *out << ucs_status_string(status);
}

void require_ok(ucs_status_t status, const char *call)
{
    if (status != UCS_OK)
        throw std::runtime_error(std::string(call) + ": " + ucs_status_string(status));
}

Data::Data(const void *buffer, size_t count, ucp_datatype_t type)
    : buffer(const_cast<void *>(buffer)), count(count), type(type)
{
}

Data::Data(const Bytes &bytes) : Data(bytes.data(), bytes.size())
{
}

Op &Op::prepare(const Data &data, const Extra &extra)
{
    Op &op = operations.emplace_back();
    ucp_request_param_t &param = op.param;
    param.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    param.op_attr_mask |= extra.attributes;
    param.user_data = &op;
    param.cb.send = [](void *request, ucs_status_t status, void *self) {
        static_cast<Op *>(self)->complete(request, status);
    };
    if (data.type != BYTE) {
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
        param.datatype = data.type;
    }
    if (extra.flags != 0) {
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
        param.flags = extra.flags;
    }
    if (extra.memh != nullptr) {
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
        param.memh = extra.memh;
    }
    if (extra.memory_type != UCS_MEMORY_TYPE_HOST) {
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMORY_TYPE;
        param.memory_type = extra.memory_type;
    }
    return op;
}

Op &Op::posted(ucs_status_ptr_t result)
{
    posting = false;
    EXPECT_EQ(0, callbacks) << "a callback ran inside the call that posted its operation";
    if (!UCS_PTR_IS_PTR(result))
        status = UCS_PTR_RAW_STATUS(result);
    else if (callbacks == 0)
        request = result;
    if (result == nullptr && (param.op_attr_mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL))
        ADD_FAILURE() << "no request in spite of NO_IMM_CMPL";
    return *this;
}

void Op::complete(void *completed, ucs_status_t result)
{
    callbacks++;
    ASSERT_FALSE(done()) << "a callback for an operation that had already ended";
    EXPECT_TRUE(posting || completed == request);
    EXPECT_NE(UCS_INPROGRESS, result);
    status = result;
    request = nullptr;
    ucp_request_free(completed);
    if (next)
        next();
}

void Op::then(const std::function<void()> &action)
{
    if (done())
        action();
    else
        next = action;
}

bool Op::done() const
{
    return status != UCS_INPROGRESS;
}

ucs_status_t Op::wait() const
{
    progress_until([this] { return done(); }, "an operation");
    return status;
}

Endpoint::operator ucp_ep_h() const
{
    return handle;
}

std::vector<std::string> Endpoint::transports() const
{
    ucp_transport_entry_t entries[16];
    auto attr = garbage<ucp_ep_attr_t>();
    attr.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS;
    attr.transports = {entries, std::size(entries), sizeof(entries[0])};
    require_ok(ucp_ep_query(handle, &attr), "ucp_ep_query");
    std::vector<std::string> names;
    for (unsigned i = 0; i < attr.transports.num_entries; i++) {
        EXPECT_STRNE("", entries[i].device_name);
        names.emplace_back(entries[i].transport_name);
    }
    return names;
}

Op &Endpoint::close(uint32_t flags)
{
    Op &op = Op::prepare(NOTHING, {0, flags});
    ucp_ep_h closing = handle;
    handle = nullptr;
    return op.posted(ucp_ep_close_nbx(closing, &op.param));
}

ucs_status_t Endpoint::wait_for_error() const
{
    progress_until([this] { return error != UCS_OK; }, "the endpoint's error");
    return error;
}

ucp_params_t Options::default_context()
{
    auto params = garbage<ucp_params_t>();
    params.field_mask = UCP_PARAM_FIELD_FEATURES;
    params.features = ALL_FEATURES;
    return params;
}

ucp_worker_params_t Options::default_worker()
{
    auto params = garbage<ucp_worker_params_t>();
    params.field_mask = 0;
    return params;
}

Options &Options::threads(ucs_thread_mode_t mode)
{
    context.field_mask |= UCP_PARAM_FIELD_MT_WORKERS_SHARED;
    context.mt_workers_shared = 1;
    worker.field_mask |= UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    worker.thread_mode = mode;
    return *this;
}

Options &Options::wakeup()
{
    context.features |= UCP_FEATURE_WAKEUP;
    return *this;
}

Node::Node(const Options &options, const ucp_config_t *config) : owns_context(true)
{
    take_next_device();
    require_ok(ucp_init(&options.context, config, &context), "ucp_init");
    create_worker(options);
}

Node::Node(Node &first, const Options &options) : context(first.context)
{
    create_worker(options);
}

void Node::create_worker(const Options &options)
{
    require_ok(ucp_worker_create(context, &options.worker, &worker), "ucp_worker_create");
    std::lock_guard<std::mutex> guard(live_nodes_lock);
    live_nodes.push_back(this);
}

Node::~Node()
{
    ucp_worker_destroy(worker);
    if (owns_context)
        ucp_cleanup(context);
    std::lock_guard<std::mutex> guard(live_nodes_lock);
    live_nodes.remove(this);
}

Bytes Node::address(uint32_t flags) const
{
    auto attr = garbage<ucp_worker_attr_t>();
    attr.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS;
    if (flags != 0) {
        attr.field_mask |= UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS;
        attr.address_flags = flags;
    }
    require_ok(ucp_worker_query(worker, &attr), "ucp_worker_query");
    const auto *start = reinterpret_cast<const uint8_t *>(attr.address);
    Bytes copy(start, start + attr.address_length);
    ucp_worker_release_address(worker, attr.address);
    return copy;
}

Endpoint &Node::connect(const Node &peer, Errors errors)
{
    return connect(peer.address(), errors);
}

Endpoint &Node::connect(const Bytes &address, Errors errors)
{
    Endpoint &ep = try_connect(address, errors);
    require_ok(ep.error, "ucp_ep_create");
    return ep;
}

// The library gets an unaligned copy that is freed as soon as the call returns.
Endpoint &Node::try_connect(const Bytes &address, Errors errors)
{
    Bytes shifted(address.size() + 1);
    std::copy(address.begin(), address.end(), shifted.begin() + 1);
    auto params = garbage<ucp_ep_params_t>();
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    params.address = reinterpret_cast<const ucp_address_t *>(&shifted[1]);
    return try_connect(params, errors);
}

static void endpoint_failed(void *arg, ucp_ep_h handle, ucs_status_t status)
{
    auto *ep = static_cast<Endpoint *>(arg);
    EXPECT_EQ(1, ++ep->errors) << "a second error callback";
    EXPECT_EQ(ep->handle, handle) << "an error callback for an endpoint that is not open";
    EXPECT_LT(status, UCS_OK);
    ep->error = status;
    if (ep->on_error)
        ep->on_error();
}

Endpoint &Node::try_connect(ucp_ep_params_t params, Errors errors)
{
    Endpoint &ep = endpoints.emplace_back();
    if (errors == HANDLED) {
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
        params.err_handler = {endpoint_failed, &ep};
    }
    ep.error = ucp_ep_create(worker, &params, &ep.handle);
    if (ep.error != UCS_OK)
        ep.handle = nullptr;
    return ep;
}

void progress_all()
{
    for (Node *node : live_nodes)
        if (!node->paused)
            ucp_worker_progress(node->worker);
}

void progress_until(const std::function<bool()> &done, const char *what)
{
    spin_until([&] { return done() || (progress_all(), false); }, what);
}

void progress_for(double seconds)
{
    for (double end = seconds_now() + seconds; seconds_now() < end; usleep(200))
        progress_all();
}

void settle()
{
    for (int i = 0; i < 100; i++)
        progress_all();
    progress_for(0.003);
}

ucs_status_t finish(ucs_status_ptr_t result)
{
    if (!UCS_PTR_IS_PTR(result))
        return UCS_PTR_RAW_STATUS(result);
    progress_until([=] { return ucp_request_check_status(result) != UCS_INPROGRESS; }, "a request");
    ucs_status_t status = ucp_request_check_status(result);
    ucp_request_free(result);
    return status;
}

void expect_all_ok(const std::vector<Op *> &ops)
{
    for (const Op *op : ops)
        EXPECT_OK(op->wait());
}

Bytes hear(const Channel &channel)
{
    progress_until([&] { return channel.has_message(); }, "the other process");
    return channel.listen();
}

Op &tag_send(ucp_ep_h ep, const Data &data, ucp_tag_t tag, const Extra &extra)
{
    Op &op = Op::prepare(data, extra);
    return op.posted(ucp_tag_send_nbx(ep, data.buffer, data.count, tag, &op.param));
}

Op &tag_send_sync(ucp_ep_h ep, const Data &data, ucp_tag_t tag)
{
    Op &op = Op::prepare(data);
    return op.posted(ucp_tag_send_sync_nbx(ep, data.buffer, data.count, tag, &op.param));
}

static Op &prepare_tag_recv(const Data &data, const Extra &extra)
{
    Op &op = Op::prepare(data, extra);
    op.param.op_attr_mask |= UCP_OP_ATTR_FIELD_RECV_INFO;
    op.param.recv_info.tag_info = &op.info;
    op.param.cb.recv = [](void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                          void *self) {
        static_cast<Op *>(self)->info = *info;
        static_cast<Op *>(self)->complete(request, status);
    };
    return op;
}

Op &tag_recv(Node &node, const Data &data, ucp_tag_t tag, ucp_tag_t mask, const Extra &extra)
{
    Op &op = prepare_tag_recv(data, extra);
    return op.posted(ucp_tag_recv_nbx(node.worker, data.buffer, data.count, tag, mask, &op.param));
}

Op &tag_recv(Node &node, const Data &data, ucp_tag_message_h message)
{
    Op &op = prepare_tag_recv(data, AS_REQUEST);
    return op.posted(
        ucp_tag_msg_recv_nbx(node.worker, data.buffer, data.count, message, &op.param));
}

static void received_length(void *request, ucs_status_t status, size_t length, void *self)
{
    static_cast<Op *>(self)->info.length = length;
    static_cast<Op *>(self)->complete(request, status);
}

Op &am_send(ucp_ep_h ep, unsigned id, const Bytes &header, const Data &data, uint32_t flags)
{
    Op &op = Op::prepare(data, {0, flags});
    return op.posted(
        ucp_am_send_nbx(ep, id, header.data(), header.size(), data.buffer, data.count, &op.param));
}

Op &am_recv(Node &node, void *descriptor, const Data &data)
{
    Op &op = Op::prepare(data);
    op.param.cb.recv_am = received_length;
    void *result =
        ucp_am_recv_data_nbx(node.worker, descriptor, data.buffer, data.count, &op.param);
    EXPECT_NE(nullptr, result) << "MPICH needs a real request";
    return op.posted(result);
}

void keep_active_messages(Node &node, unsigned id, void **latest)
{
    auto handler = garbage<ucp_am_handler_param_t>();
    handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                         UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS;
    handler.id = id;
    handler.flags = UCP_AM_FLAG_PERSISTENT_DATA;
    handler.arg = latest;
    handler.cb = [](void *arg, const void *, size_t, void *data, size_t,
                    const ucp_am_recv_param_t *) {
        *static_cast<void **>(arg) = data;
        return UCS_INPROGRESS;
    };
    require_ok(ucp_worker_set_am_recv_handler(node.worker, &handler), "setting a handler");
}

Op &stream_send(ucp_ep_h ep, const Data &data)
{
    Op &op = Op::prepare(data);
    return op.posted(ucp_stream_send_nbx(ep, data.buffer, data.count, &op.param));
}

Op &stream_recv(ucp_ep_h ep, const Data &data, uint32_t flags)
{
    Op &op = Op::prepare(data, {0, flags});
    op.param.cb.recv_stream = received_length;
    return op.posted(ucp_stream_recv_nbx(ep, data.buffer, data.count, &op.info.length, &op.param));
}

Op &put(ucp_ep_h ep, const Data &data, uint64_t address, ucp_rkey_h key, const Extra &extra)
{
    Op &op = Op::prepare(data, extra);
    return op.posted(ucp_put_nbx(ep, data.buffer, data.count, address, key, &op.param));
}

Op &get(ucp_ep_h ep, const Data &data, uint64_t address, ucp_rkey_h key, const Extra &extra)
{
    Op &op = Op::prepare(data, extra);
    return op.posted(ucp_get_nbx(ep, data.buffer, data.count, address, key, &op.param));
}

Op &atomic(ucp_ep_h ep, ucp_atomic_op_t opcode, const void *operand, size_t width, void *result,
           uint64_t address, ucp_rkey_h key)
{
    Op &op = Op::prepare();
    op.param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    op.param.datatype = ucp_dt_make_contig(width);
    if (result != nullptr) {
        op.param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        op.param.reply_buffer = result;
    }
    return op.posted(ucp_atomic_op_nbx(ep, opcode, operand, 1, address, key, &op.param));
}

Op &flush(ucp_ep_h ep)
{
    Op &op = Op::prepare();
    return op.posted(ucp_ep_flush_nbx(ep, &op.param));
}

Op &flush(Node &node)
{
    Op &op = Op::prepare();
    return op.posted(ucp_worker_flush_nbx(node.worker, &op.param));
}

ucp_tag_recv_info_t arrival(Node &node, ucp_tag_t tag)
{
    ucp_tag_recv_info_t info = {};
    progress_until([&] { return ucp_tag_probe_nb(node.worker, tag, EXACT, 0, &info) != nullptr; },
                   "a message");
    return info;
}

void exchange(ucp_ep_h ep, Node &receiver, size_t size)
{
    const ucp_tag_t tag = 0xe8c4a96e;
    Bytes out = pattern(size, tag);
    Op &sent = tag_send(ep, out, tag);
    recv_pattern(receiver, size, tag);
    EXPECT_OK(sent.wait());
}

void send_pattern(ucp_ep_h ep, size_t size, ucp_tag_t tag)
{
    Bytes out = pattern(size, tag);
    EXPECT_OK(tag_send(ep, out, tag).wait());
}

void recv_pattern(Node &node, size_t size, ucp_tag_t tag)
{
    Bytes in = blank(size);
    Op &received = tag_recv(node, in, tag);
    EXPECT_OK(received.wait());
    EXPECT_EQ(size, received.info.length);
    EXPECT_TRUE(same(pattern(size, tag), in));
}

Region::Region(Node &owner, void *address, size_t length, unsigned flags, unsigned rights)
    : context(owner.context)
{
    auto params = garbage<ucp_mem_map_params_t>();
    params.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH;
    params.length = length;
    if (address != nullptr) {
        params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_ADDRESS;
        params.address = address;
    } else {
        flags |= UCP_MEM_MAP_ALLOCATE;
    }
    if (flags != 0) {
        params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_FLAGS;
        params.flags = flags;
    }
    if (rights != 0) {
        params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_PROT;
        params.prot = rights | UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE;
    }
    require_ok(ucp_mem_map(context, &params, &memh), "ucp_mem_map");

    auto attr = garbage<ucp_mem_attr_t>();
    attr.field_mask =
        UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH | UCP_MEM_ATTR_FIELD_MEM_TYPE;
    require_ok(ucp_mem_query(memh, &attr), "ucp_mem_query");
    EXPECT_EQ(UCS_MEMORY_TYPE_HOST, attr.mem_type);
    EXPECT_GE(attr.length, length);
    EXPECT_TRUE(address == nullptr || length == 0 || address == attr.address);
    memory = static_cast<uint8_t *>(attr.address);
}

Region::~Region()
{
    EXPECT_OK(ucp_mem_unmap(context, memh));
}

uint64_t Region::at(size_t offset) const
{
    return reinterpret_cast<uintptr_t>(memory) + offset;
}

// The byte between the two leaves the key unaligned.
constexpr size_t KEY_OFFSET = sizeof(uint64_t) + 1;

Bytes Region::describe() const
{
    void *key = nullptr;
    size_t size = 0;
    require_ok(ucp_rkey_pack(context, memh, &key, &size), "ucp_rkey_pack");
    EXPECT_LE(size, 1024U) << "too long for Open MPI's dynamic windows";
    Bytes description(KEY_OFFSET + size);
    uint64_t base = at();
    memcpy(description.data(), &base, sizeof(base));
    memcpy(&description[KEY_OFFSET], key, size);
    ucp_rkey_buffer_release(key);
    return description;
}

Remote::Remote(ucp_ep_h ep, const Bytes &description)
    : status(ucp_ep_rkey_unpack(ep, &description[KEY_OFFSET], &key))
{
    memcpy(&base, description.data(), sizeof(base));
}

Remote::~Remote()
{
    if (status == UCS_OK)
        ucp_rkey_destroy(key);
}

Served::Served(Node &server, const Node &client) : server(server)
{
    if (&server == &client)
        return;
    server.paused = true;
    thread = std::thread([this] {
        while (!stop)
            if (ucp_worker_progress(this->server.worker) == 0)
                usleep(20);
    });
}

Served::~Served()
{
    stop = true;
    if (thread.joinable())
        thread.join();
    server.paused = false;
}

TransportTest::TransportTest() : env(GetParam().settings)
{
}

TransportTest::~TransportTest()
{
    operations.clear();
}

bool TransportTest::has(Trait trait)
{
    return (GetParam().traits & trait) != 0;
}

void TransportTest::expect_transport(const Endpoint &ep)
{
    std::string allowed = std::string(",") + getenv("UCX_TLS") + ",";
    std::vector<std::string> names = ep.transports();
    EXPECT_FALSE(names.empty());
    for (const std::string &name : names)
        EXPECT_NE(std::string::npos, allowed.find("," + name + ",")) << "it uses " << name;
}

void PairTest::SetUp()
{
    restart();
}

void PairTest::TearDown()
{
    // After a failure, operations may still point into the test's stack.
    if (!HasFailure() && ep != nullptr && ep->handle != nullptr && ep->error == UCS_OK) {
        exchange(*ep, *receiver);
        expect_transport(*ep);
        EXPECT_OK(ep->close().wait());
    }
    stop();
}

void PairTest::restart(const Options &options)
{
    stop();
    for (int i = 0; i < (has(OWN_WORKER) ? 1 : 2); i++) {
        nodes[i] = std::make_unique<Node>(options);
        receiver = nodes[i].get();
    }
    sender = nodes[0].get();
    ep = &sender->connect(*receiver);
}

void PairTest::stop()
{
    ep = reverse = nullptr;
    sender = receiver = nullptr;
    for (auto &node : nodes)
        node.reset();
}

Endpoint &PairTest::back()
{
    if (reverse == nullptr)
        reverse = has(OWN_WORKER) ? ep : &receiver->connect(*sender);
    return *reverse;
}
