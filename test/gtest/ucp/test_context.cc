// Settings, the choice of transport, and what contexts and workers report.
#include "ucp/fixture.h"

namespace
{

// Reads the settings and starts a context and a worker; returns the first error.
ucs_status_t start(const Options &options = {}, const char *prefix = nullptr)
{
    ucp_config_t *config = nullptr;
    ucp_context_h context = nullptr;
    ucp_worker_h worker = nullptr;
    ucs_status_t status = ucp_config_read(prefix, nullptr, &config);
    if (status != UCS_OK)
        return status;
    status = ucp_init(&options.context, config, &context);
    ucp_config_release(config);
    if (status != UCS_OK)
        return status;
    status = ucp_worker_create(context, &options.worker, &worker);
    if (status == UCS_OK)
        ucp_worker_destroy(worker);
    ucp_cleanup(context);
    return status;
}

class Config
{
public:
    explicit Config(const char *prefix = nullptr)
    {
        require_ok(ucp_config_read(prefix, nullptr, &handle), "ucp_config_read");
    }

    ~Config()
    {
        ucp_config_release(handle);
    }

    ucp_config_t *handle = nullptr;
};

std::string transport_between(Node &from, Node &to, uint32_t address_flags = 0)
{
    Endpoint &ep = from.connect(to.address(address_flags));
    exchange(ep, to);
    return ep.transports().at(0);
}

std::string chosen_transport(const ucp_config_t *config = nullptr)
{
    Node one({}, config), other({}, config);
    return transport_between(one, other);
}

TEST(Selection, BestTransportNeedsNoSetting)
{
    ScopedEnv env;
    env.set("UCX_TLS", nullptr);
    Node one, other;
    EXPECT_EQ("self", transport_between(one, one));
    EXPECT_EQ("shm", transport_between(one, other));
    Endpoint &guarded = one.connect(other, HANDLED);
    exchange(guarded, other);
    EXPECT_EQ("shm", guarded.transports().at(0)) << "error handling must not cost shm";
}

TEST(Selection, NetworkOnlyAddressLeavesOutShm)
{
    ScopedEnv env("UCX_TLS=shm,tcp");
    Node one, other;
    EXPECT_EQ("tcp", transport_between(one, other, UCP_WORKER_ADDRESS_FLAG_NET_ONLY));
    EXPECT_LE(other.address(UCP_WORKER_ADDRESS_FLAG_NET_ONLY).size(), other.address().size());
}

TEST(Selection, ListsAsPeopleTypeThem)
{
    const std::pair<const char *, const char *> cases[] = {
        {"sm", "shm"},           {"posix,self", "shm"},
        {"sysv,cma", "shm"},     {"all", "shm"},
        {"TCP", "tcp"},          {" self , tcp ", "tcp"},
        {"tcp,", "tcp"},         {"tcp,tcp", "tcp"},
        {"^sm", "tcp"},          {"^tcp", "shm"},
        {"^shm,udp", "tcp"},     {"rc,tcp", "tcp"},
        {"rc_x,dc_x,sm", "shm"}, {"tcp,cuda_copy,cuda_ipc", "tcp"}};
    for (auto [list, expected] : cases) {
        SCOPED_TRACE(list);
        ScopedEnv env;
        env.set("UCX_TLS", list);
        EXPECT_EQ(expected, chosen_transport());
    }
}

TEST(Selection, PeersWithNothingInCommonAreUnreachable)
{
    ScopedEnv env("UCX_TLS=shm");
    Node one;
    env.set("UCX_TLS", "tcp");
    Node other;
    std::string log = stderr_of(
        [&] { EXPECT_EQ(UCS_ERR_UNREACHABLE, one.try_connect(other.address(), UNHANDLED).error); });
    for (const char *word : {"shm", "tcp", "UCX_TLS"})
        EXPECT_TRUE(one_line(log, word));
}

TEST(Settings, BadOnesGiveAnErrorAndOneLine)
{
    const struct {
        const char *settings, *culprit;
    } cases[] = {
        {"UCX_TLS=tpc", "tpc"},
        {"UCX_TLS=tcp UCX_NET_DEVICES=nosuch0", "nosuch0"},
        {"UCX_RNDV_THRESH=lots", "RNDV_THRESH"},
        {"UCX_RNDV_THRESH=-1", "RNDV_THRESH"},
        {"UCX_RNDV_THRESH=8q", "RNDV_THRESH"},
        {"UCX_RNDV_THRESH=99999999999999999999999", "RNDV_THRESH"},
        {"UCX_LOG_LEVEL=loud", "LOG_LEVEL"},
        {"WEFT_SHM_CMA=maybe", "SHM_CMA"},
        {"WEFT_IP_FAMILY=ipv5", "IP_FAMILY"},
    };
    for (auto [settings, culprit] : cases) {
        SCOPED_TRACE(settings);
        ScopedEnv env(settings);
        EXPECT_TRUE(one_line(stderr_of([] { EXPECT_LT(start(), UCS_OK); }), culprit));
    }
}

TEST(Settings, TextFromTheUserStaysText)
{
    ScopedEnv env;
    env.set("UCX_RNDV_THRESH", "%s%n\n\033[2J");
    std::string log = stderr_of([] { EXPECT_EQ(UCS_ERR_INVALID_PARAM, start()); });
    EXPECT_TRUE(one_line(log, "%s%n"));
    EXPECT_EQ(std::string::npos, log.find('\033'));
}

TEST(Settings, NoUsableTransportIsNoDevice)
{
    ScopedEnv env("UCX_TLS=rc_verbs");
    EXPECT_TRUE(one_line(stderr_of([] { EXPECT_EQ(UCS_ERR_NO_DEVICE, start()); }), "UCX_TLS"));
    EXPECT_STREQ("No such device", ucs_status_string(UCS_ERR_NO_DEVICE));
}

// Only a rendezvous keeps the sender of a small message waiting for the match.
bool waits_for_the_receiver(size_t size)
{
    Node one, other;
    Bytes out = pattern(size, 1);
    Op &sent = tag_send(one.connect(other), out, 1);
    arrival(other, 1);
    settle();
    bool waited = !sent.done();
    recv_pattern(other, size, 1);
    EXPECT_OK(sent.wait());
    return waited;
}

TEST(Settings, SizesAsPeopleTypeThem)
{
    for (const char *size : {"2048", "2k", "2K", "2kb", "2KB", " 2 KB ", "2KiB"}) {
        SCOPED_TRACE(size);
        ScopedEnv env("UCX_TLS=shm");
        env.set("UCX_RNDV_THRESH", size);
        EXPECT_FALSE(waits_for_the_receiver(2047));
        EXPECT_TRUE(waits_for_the_receiver(2049));
    }
}

TEST(Settings, ValidOnesAreAcceptedSilently)
{
    const std::pair<const char *, const char *> cases[] = {
        {"UCX_RNDV_THRESH", "Auto"},       {"UCX_RNDV_THRESH", "INF"},
        {"UCX_RNDV_THRESH", "1M"},         {"UCX_LOG_LEVEL", " Warn "},
        {"UCX_LOG_LEVEL", "ERROR"},        {"WEFT_SHM_CMA", "No"},
        {"WEFT_SHM_CMA", "off"},           {"WEFT_SHM_CMA", "1"},
        {"WEFT_IP_FAMILY", "IPv6"},        {"UCX_NET_DEVICES", " lo, "},
        {"UCX_MEMTYPE_CACHE", "n"},        {"UCX_ZCOPY_THRESH", "16k"},
        {"UCX_RNDV_SCHEME", "auto"},       {"UCX_MAX_RNDV_RAILS", "1"},
        {"UCX_WARN_UNUSED_ENV_VARS", "n"}, {"UCX_ERROR_SIGNALS", ""},
        {"UCX_MEM_EVENTS", "no"},          {"UCX_TCP_CM_REUSEADDR", "y"},
        {"UCX_IB_GID_INDEX", "3"},         {"UCX_PROTO_ENABLE", "y"},
        {"UCX_POSIX_USE_PROC_LINK", "n"}};
    for (auto [name, value] : cases) {
        ScopedEnv env;
        env.set(name, value);
        EXPECT_EQ("", stderr_of([] { EXPECT_OK(start()); })) << name << "=" << value;
    }
}

TEST(Settings, PrefixOverridesThePlainName)
{
    ScopedEnv env("UCX_TLS=shm MPI_UCX_TLS=tcp");
    EXPECT_EQ("tcp", chosen_transport(Config("MPI").handle));
    EXPECT_EQ("shm", chosen_transport(Config("OSHMEM").handle));
    EXPECT_EQ("shm", chosen_transport(Config().handle));
}

TEST(Settings, ModifyAndPrint)
{
    ScopedEnv env("UCX_TLS=shm");
    Config config;
    auto modify = [&](const char *name, const char *value) {
        return ucp_config_modify(config.handle, name, value);
    };
    EXPECT_OK(modify("TLS", "tcp"));
    // UCC gives up if either of these is refused.
    EXPECT_OK(modify("NET_DEVICES", "lo"));
    EXPECT_OK(modify("MEMTYPE_COPY_ENABLE", "n"));
    stderr_of([&] { EXPECT_EQ(UCS_ERR_INVALID_PARAM, modify("RNDV_THRESH", "lots")); });
    EXPECT_EQ("tcp", chosen_transport(config.handle));
    std::string text = "\n" + printed_by([&](FILE *out) {
                           ucp_config_print(config.handle, out, "title", UCS_CONFIG_PRINT_CONFIG);
                       });
    EXPECT_NE(std::string::npos, text.find("\nUCX_TLS=tcp\n")) << text;
}

TEST(Context, ReportsItsVersionAndThreadLevel)
{
    unsigned major = 0, minor = 0, release = 0;
    ucp_get_version(&major, &minor, &release);
    EXPECT_TRUE(major == UCP_API_MAJOR && minor == UCP_API_MINOR);
    std::string version = std::to_string(major) + "." + std::to_string(minor) + ".";
    EXPECT_EQ(version + std::to_string(release), ucp_get_version_string());
    ucp_lib_attr_t attr = {UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL, UCS_THREAD_MODE_SINGLE};
    EXPECT_OK(ucp_lib_query(&attr));
    EXPECT_EQ(UCS_THREAD_MODE_MULTI, attr.max_thread_level);
}

// Those headers had shorter structures, which a sanitizer guards here.
TEST(Context, ServesCallersBuiltWithOtherVersions)
{
    for (unsigned minor : {13, 99}) {
        ucp_params_t full = Options::default_context();
        Bytes params(offsetof(ucp_params_t, node_local_id));
        memcpy(params.data(), &full, params.size());
        ucp_context_h context = nullptr;
        ASSERT_OK(ucp_init_version(1, minor, reinterpret_cast<ucp_params_t *>(params.data()),
                                   nullptr, &context));
        Bytes attr(offsetof(ucp_context_attr_t, device_counter_size));
        attr[0] = UCP_ATTR_FIELD_REQUEST_SIZE | UCP_ATTR_FIELD_THREAD_MODE |
                  UCP_ATTR_FIELD_MEMORY_TYPES | UCP_ATTR_FIELD_NAME;
        EXPECT_OK(ucp_context_query(context, reinterpret_cast<ucp_context_attr_t *>(attr.data())));
        ucp_cleanup(context);
    }
}

TEST(Context, QueriesTouchOnlyWhatIsAsked)
{
    Options options;
    options.context.field_mask |= UCP_PARAM_FIELD_NAME;
    options.context.name = "a-context";
    // Open MPI leaves the other bits of the flags uninitialised.
    options.worker.field_mask |= UCP_WORKER_PARAM_FIELD_NAME | UCP_WORKER_PARAM_FIELD_FLAGS;
    options.worker.name = "a-worker-with-a-name-that-is-longer-than-the-limit";
    Node node(options);

    auto context = garbage<ucp_context_attr_t>();
    context.field_mask = UCP_ATTR_FIELD_NAME | UCP_ATTR_FIELD_MEMORY_TYPES;
    ASSERT_OK(ucp_context_query(node.context, &context));
    EXPECT_STREQ("a-context", context.name);
    EXPECT_EQ(1U << UCS_MEMORY_TYPE_HOST, context.memory_types);
    EXPECT_EQ(garbage<size_t>(), context.request_size);
    EXPECT_EQ(garbage<size_t>(), context.device_counter_size);

    auto worker = garbage<ucp_worker_attr_t>();
    worker.field_mask = UCP_WORKER_ATTR_FIELD_NAME;
    ASSERT_OK(ucp_worker_query(node.worker, &worker));
    EXPECT_EQ(std::string(options.worker.name, UCP_ENTITY_NAME_MAX - 1), worker.name);
    EXPECT_EQ(garbage<size_t>(), worker.address_length);
    EXPECT_EQ(garbage<size_t>(), worker.max_am_header);
}

TEST(Context, WorkersGetTheThreadModeTheyAskFor)
{
    for (auto mode : {UCS_THREAD_MODE_SINGLE, UCS_THREAD_MODE_SERIALIZED, UCS_THREAD_MODE_MULTI}) {
        Node node(Options().threads(mode));
        auto attr = garbage<ucp_worker_attr_t>();
        attr.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE;
        ASSERT_OK(ucp_worker_query(node.worker, &attr));
        EXPECT_GE(attr.thread_mode, mode);
    }
}

TEST(Context, DeviceFeaturesAreUnsupported)
{
    Options options;
    options.context.features |= UCP_FEATURE_DEVICE;
    EXPECT_TRUE(one_line(stderr_of([&] { EXPECT_EQ(UCS_ERR_UNSUPPORTED, start(options)); })));
}

TEST(Context, BadMappingsAreRefused)
{
    Node node;
    Bytes memory(64 * KiB);
    const struct {
        void *address;
        size_t length;
        unsigned flags;
    } cases[] = {{nullptr, KiB, 0},
                 {memory.data(), KiB, UCP_MEM_MAP_FIXED},
                 {nullptr, KiB, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED},
                 {&memory[1], KiB, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED},
                 {memory.data(), SIZE_MAX, 0},
                 {nullptr, SIZE_MAX / 2, UCP_MEM_MAP_ALLOCATE}};
    for (auto [address, length, flags] : cases) {
        SCOPED_TRACE(testing::Message() << address << ", " << length << ", flags " << flags);
        auto params = garbage<ucp_mem_map_params_t>();
        params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                            UCP_MEM_MAP_PARAM_FIELD_FLAGS;
        params.address = address;
        params.length = length;
        params.flags = flags;
        ucp_mem_h memh = nullptr;
        EXPECT_TRUE(one_line(
            stderr_of([&] { EXPECT_LT(ucp_mem_map(node.context, &params, &memh), UCS_OK); })));
    }
}

} // namespace
