// Hosts that confine a process: containers, system call filters and limits.
#include "common/network.h"
#include "scenarios/scenario.h"

#include <arpa/inet.h>
#include <csignal>
#include <fcntl.h>
#include <filesystem>
#include <fstream>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

namespace fs = std::filesystem;

namespace
{

using Side = std::function<void(const Channel &other)>;

void two_processes(const Side &first, const Side &second)
{
    in_child([&] {
        Child other(second);
        first(other);
        EXPECT_TRUE(other.succeeded());
    });
}

// For every thread of this process.
void forbid(const std::vector<unsigned> &calls, unsigned error = EPERM)
{
    std::vector<sock_filter> code = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0)};
    for (unsigned call : calls) {
        code.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1));
        code.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error));
    }
    code.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
    sock_fprog program = {static_cast<unsigned short>(code.size()), code.data()};
    require(
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
            syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program) == 0,
        "a seccomp filter");
}

void forbid_copies()
{
    forbid({SYS_process_vm_readv, SYS_process_vm_writev});
}

std::string info_of(ucp_ep_h ep)
{
    return printed_by([&](FILE *stream) { ucp_ep_print_info(ep, stream); });
}

// Messages, and remote access to both kinds of memory, in both directions at once.
void work_with(const Channel &other, Node &node, Endpoint &ep, const char *transport = "shm")
{
    const size_t length = 300 * KiB;
    Bytes heap = blank(length), out = pattern(length, 1);
    for (size_t size : TYPICAL_SIZES)
        swap_messages(node, ep, size);
    for (void *address : {static_cast<void *>(heap.data()), static_cast<void *>(nullptr)}) {
        Region region(node, address, length);
        other.tell(region.describe());
        Remote remote(ep, hear(other));
        Bytes in = blank(length);
        EXPECT_OK(put(ep, out, remote.base, remote.key).wait());
        EXPECT_OK(flush(ep).wait());
        EXPECT_OK(get(ep, in, remote.base, remote.key).wait());
        barrier(other);
        EXPECT_TRUE(same(out, in));
        EXPECT_TRUE(holds(region.memory, out));
    }
    EXPECT_EQ(transport, ep.transports().at(0));
    barrier(other);
}

Side working_after(const std::function<void()> &confine, const char *transport = "shm")
{
    return [=](const Channel &other) {
        confine();
        Node node;
        work_with(other, node, meet(node, other), transport);
    };
}

TEST(Sandbox, CopiesForbiddenFromTheStart)
{
    Side side = [](const Channel &other) {
        forbid_copies();
        Node node;
        Endpoint &ep = meet(node, other);
        swap_messages(node, ep, 64 * MiB);
        work_with(other, node, ep);
        EXPECT_TRUE(has_text(info_of(ep), "copy: off: Operation not permitted")) << info_of(ep);
        EXPECT_TRUE(has_text(published_counters(), "off: Operation not permitted"));
        barrier(other);
    };
    two_processes(side, side);
}

TEST(Sandbox, CopiesForbiddenInMidTransfer)
{
    auto side = [](bool forbids) {
        return [=](const Channel &other) {
            Node node;
            Endpoint &ep = meet(node, other);
            work_with(other, node, ep);
            Bytes out = pattern(16 * MiB, 1), in = blank(out.size());
            const uint8_t untouched = in[0];
            std::vector<Op *> ops = {&tag_recv(node, in, 1), &tag_send(ep, out, 1)};
            progress_until([&] { return in[0] != untouched; }, "the transfer to begin");
            if (forbids)
                forbid_copies();
            expect_all_ok(ops);
            EXPECT_TRUE(same(out, in));
            work_with(other, node, ep);
        };
    };
    two_processes(side(true), side(true));
    two_processes(side(true), side(false));
}

TEST(Sandbox, NewerSystemCallsAreOptional)
{
    Side side = working_after([] {
        forbid({SYS_membarrier, SYS_sched_setattr, SYS_userfaultfd}, ENOSYS);
    });
    two_processes(side, side);
}

TEST(Sandbox, NoMemoryFilesMeansTcp)
{
    Side side = working_after([] { forbid({SYS_memfd_create}, ENOSYS); }, "tcp");
    two_processes(side, side);
}

TEST(Sandbox, NoRandomNumbersIsAnError)
{
    in_child([] {
        forbid({SYS_getrandom}, ENOSYS);
        EXPECT_TRUE(one_line(stderr_of([] { EXPECT_ANY_THROW(Node()); }), "getrandom"));
    });
}

// Over tcp, long messages go to the socket as pages, and not as a copy.
class TcpPages : public testing::Test
{
protected:
    static constexpr size_t LONG = 5 * MiB + 3;

    // `prepare` is given the data, and returns the memory from which to send it.
    static void transfer(
        const std::function<const void *(const Bytes &)> &prepare,
        const std::function<void()> &meanwhile = [] {})
    {
        in_child([&] {
            Node sender, receiver;
            Endpoint &ep = sender.connect(receiver);
            exchange(ep, receiver);
            const Bytes out = pattern(LONG, 1);
            Bytes in = blank(LONG);
            const uint8_t untouched = in[0];
            const std::vector<Op *> ops = {&tag_send(ep, {prepare(out), LONG}, 1),
                                           &tag_recv(receiver, in, 1)};
            progress_until([&] { return in[0] != untouched; }, "the transfer to begin");
            meanwhile();
            expect_all_ok(ops);
            EXPECT_TRUE(same(out, in));
        });
    }

    static const void *in_place(const Bytes &out)
    {
        return out.data();
    }

    ScopedEnv settings{"UCX_TLS=tcp"};
};

TEST_F(TcpPages, AreCopiedIfASystemCallIsRefused)
{
    for (unsigned call : {SYS_pipe2, SYS_vmsplice, SYS_splice}) {
        transfer([&](const Bytes &out) { return forbid({call}), out.data(); });
        transfer(in_place, [&] { forbid({call}, ENOSYS); });
    }
}

TEST_F(TcpPages, NeedNoDescriptor)
{
    transfer(
        [](const Bytes &out) {
            set_limit(RLIMIT_NOFILE, 64);
            while (dup(STDERR_FILENO) >= 0)
                continue;
            return out.data();
        },
        [] { set_limit(RLIMIT_NOFILE, 256); });
}

TEST_F(TcpPages, SurviveAFork)
{
    transfer(in_place, [] { in_child([] {}); });
}

// Secret memory cannot be pinned. On a kernel that has none, the refusal is feigned.
TEST_F(TcpPages, ComeFromAReadOnlyFileAndFromMemoryThatCannotBePinned)
{
    transfer([](const Bytes &out) {
        const int file = memfd_create("data", 0), secret = int(syscall(SYS_memfd_secret, 0));
        require(write(file, out.data(), LONG) == ssize_t(LONG), "a file");
        auto *memory = static_cast<char *>(mmap(nullptr, LONG, PROT_READ, MAP_PRIVATE, file, 0));
        if (secret >= 0 && ftruncate(secret, 64 * KiB) == 0) {
            require(mmap(memory + MiB, 64 * KiB, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                         secret, 0) != MAP_FAILED,
                    "secret memory");
            memcpy(memory + MiB, &out[MiB], 64 * KiB);
        } else {
            forbid({SYS_vmsplice}, EFAULT);
        }
        return memory;
    });
}

// The receiver is stopped with the pages in its socket. Only a late stop lets its receive succeed.
TEST_F(TcpPages, ThatChangeAfterAForcedCloseAreNotReceived)
{
    const size_t size = 512 * KiB;
    Child receiver([&](const Channel &other) {
        Node node;
        meet(node, other, HANDLED);
        // This opens the window far enough.
        for (int i = 0; i < 4; i++)
            recv_pattern(node, LONG, 1);
        Bytes in = blank(size);
        arrival(node, 2);
        progress_all();
        const Op &receive = tag_recv(node, in, 2);
        require(raise(SIGSTOP) == 0, "a stop");
        if (receive.wait() == UCS_OK) {
            EXPECT_TRUE(same(pattern(size, 2), in));
        }
    });
    Node node;
    Endpoint &ep = meet(node, receiver, HANDLED);
    for (int i = 0; i < 4; i++)
        send_pattern(ep, LONG, 1);
    Bytes out = pattern(size, 2);
    const std::vector<Op *> sends = {&tag_send(ep, out, 2), &tag_send(ep, out, 3),
                                     &tag_send(ep, out, 4)};
    siginfo_t stopped = {};
    progress_until(
        [&] {
            waitid(P_PID, receiver.pid, &stopped, WSTOPPED | WNOHANG);
            return stopped.si_pid != 0;
        },
        "the receiver to stop");
    settle();
    ep.close(UCP_EP_CLOSE_FLAG_FORCE).wait();
    for (const Op *send : sends)
        send->wait();
    fill_pattern(out.data(), size, 3);
    receiver.resume();
    progress_until([&] { return receiver.has_ended(); }, "the receiver");
    EXPECT_TRUE(receiver.succeeded());
}

// Becomes root of a user namespace, which leaves no rights over processes outside it.
bool enter_namespaces(int flags)
{
    const std::string user = std::to_string(geteuid()), group = std::to_string(getegid());
    return unshare(CLONE_NEWUSER | flags) == 0 &&
           std::ofstream("/proc/self/uid_map") << "0 " + user + " 1" << std::flush &&
           std::ofstream("/proc/self/setgroups") << "deny" << std::flush &&
           std::ofstream("/proc/self/gid_map") << "0 " + group + " 1" << std::flush;
}

class Container : public testing::Test
{
protected:
    void SetUp() override
    {
        if (!Child([](const Channel &) { _exit(!enter_namespaces(CLONE_NEWNS)); }).succeeded())
            GTEST_SKIP() << "this user cannot make namespaces";
        require(mkdtemp(directory) != nullptr, "a directory");
    }

    void TearDown() override
    {
        fs::remove_all(directory);
    }

    // The side runs as process 1, and so does the peer whose pid it might be tempted to use.
    static Side as_init(int flags, const Side &side)
    {
        return [=](const Channel &other) {
            require(enter_namespaces(CLONE_NEWPID | CLONE_NEWIPC | flags), "namespaces");
            in_child([&] {
                EXPECT_EQ(1, getpid());
                side(other);
            });
        };
    }

    static void work_without_pids(const Channel &other)
    {
        Node node;
        Endpoint &ep = meet(node, other);
        work_with(other, node, ep);
        EXPECT_TRUE(has_text(info_of(ep), "another pid namespace")) << info_of(ep);
        barrier(other);
    }

    char directory[32] = "/tmp/weft-test-XXXXXX";
};

TEST_F(Container, OwnUserNamespaces)
{
    Side side = working_after([] { require(enter_namespaces(0), "a namespace"); });
    two_processes(side, side);
}

TEST_F(Container, PeerThatIsNotDumpable)
{
    in_child([] {
        require(enter_namespaces(0), "a namespace");
        two_processes(working_after([] {}), working_after([] { prctl(PR_SET_DUMPABLE, 0); }));
    });
}

TEST_F(Container, OwnPidNamespacesOnOneNetwork)
{
    two_processes(as_init(0, work_without_pids), as_init(0, work_without_pids));
}

TEST_F(Container, NothingSharedButADirectory)
{
    ScopedEnv env(std::string("UCX_NET_DEVICES=all WEFT_SHM_DIR=") + directory);
    Side side = as_init(CLONE_NEWNET, work_without_pids);
    two_processes(side, side);
    EXPECT_TRUE(fs::is_empty(directory));
}

TEST_F(Container, DeathInAnotherPidNamespaceIsNoticed)
{
    Side survivor = [](const Channel &other) {
        Node node;
        Endpoint &ep = meet(node, other, HANDLED);
        work_with(other, node, ep);
        EXPECT_EQ(UCS_ERR_CONNECTION_RESET, ep.wait_for_error());
    };
    Side victim = [](const Channel &other) {
        Node node;
        work_with(other, node, meet(node, other, HANDLED));
        _exit(HasFailure());
    };
    two_processes(as_init(0, survivor), as_init(0, victim));
}

TEST_F(Container, SocketsOfKilledProcessesAreClearedAway)
{
    ScopedEnv env(std::string("WEFT_SHM_DIR=") + directory);
    auto serve = [](const Channel &parent) {
        Node node;
        parent.tell();
        parent.listen();
    };
    auto files = [&] { return std::distance(fs::directory_iterator(directory), {}); };
    std::ofstream(fs::path(directory) / "weft-notes") << "someone else's";
    Child living(serve), killed(serve);
    living.listen();
    killed.listen();
    killed.kill();
    EXPECT_EQ(3, files());
    {
        Node newcomer;
    }
    EXPECT_EQ(2, files());
}

// Each process sends to the next, and stays.
void start_ring(std::list<Child> &ring, size_t size)
{
    Bytes addresses[16];
    for (Bytes &address : addresses)
        address =
            ring.emplace_back([=](const Channel &parent) {
                    Node node;
                    Endpoint &ep = meet(node, parent);
                    swap_messages(node, ep, size);
                    parent.tell({!testing::Test::HasFailure() && ep.transports()[0] == "shm"});
                    parent.listen();
                })
                .listen();
    size_t next = 0;
    for (Child &child : ring)
        child.tell(addresses[++next % std::size(addresses)]);
    for (Child &child : ring)
        EXPECT_EQ(Bytes{true}, child.listen());
}

TEST_F(Container, TinyDevShmStaysEmptyThroughKills)
{
    in_child([] {
        require(enter_namespaces(CLONE_NEWNS | CLONE_NEWIPC) &&
                    mount("tiny", "/dev/shm", "tmpfs", 0, "size=1m") == 0,
                "a small /dev/shm");
        for (int run = 0; run < 2; run++) {
            std::list<Child> ring;
            start_ring(ring, 2 * MiB);
        }
        std::ostringstream segments;
        segments << std::ifstream("/proc/sysvipc/shm").rdbuf();
        EXPECT_LE(lines_in(segments.str()), 1U);
        EXPECT_TRUE(fs::is_empty("/dev/shm"));
    });
}

TEST(Limit, FileSize)
{
    Side side = working_after([] { set_limit(RLIMIT_FSIZE, 64 * KiB); }, "tcp");
    two_processes(side, side);
}

// A daemon's descriptors 0 to 2 are free, and whatever gets number 2 is sent all its messages.
TEST(Limit, ClosedStandardStreamsStayClosed)
{
    in_child([] {
        const int output = dup(STDOUT_FILENO);
        for (int fd = 0; fd <= STDERR_FILENO; fd++)
            close(fd);
        Node sender, receiver;
        Region region(sender, nullptr, KiB);
        exchange(sender.connect(receiver), receiver);
        const int lowest[] = {dup(output), dup(output), dup(output)};
        EXPECT_EQ(STDERR_FILENO, lowest[2]);
    });
}

// While it lives, the process can open only so many more descriptors.
class Shortage
{
public:
    explicit Shortage(size_t spare)
    {
        set_limit(RLIMIT_NOFILE, 256);
        for (int fd; (fd = dup(STDOUT_FILENO)) >= 0;)
            taken.push_back(fd);
        leave(taken.size() - spare);
    }

    ~Shortage()
    {
        leave(0);
    }

private:
    void leave(size_t count)
    {
        for (; taken.size() > count; taken.pop_back())
            close(taken.back());
    }

    std::vector<int> taken;
};

class Descriptors : public TransportTest
{
};
ON_TRANSPORTS(Descriptors, 0, OWN_WORKER);

TEST_P(Descriptors, StartUpNamesTheLimitOrWorks)
{
    in_child([] {
        const ucp_params_t params = Options().wakeup().context;
        ucs_status_t status = UCS_ERR_LAST;
        for (size_t spare = 0; status != UCS_OK && spare < 32; spare++) {
            const std::string log = stderr_of([&] {
                Shortage shortage(spare);
                ucp_context_h context;
                ucp_worker_h worker;
                if ((status = ucp_init(&params, nullptr, &context)) != UCS_OK)
                    return;
                const ucp_worker_params_t none = {};
                if ((status = ucp_worker_create(context, &none, &worker)) == UCS_OK)
                    ucp_worker_destroy(worker);
                ucp_cleanup(context);
            });
            EXPECT_TRUE(status == UCS_OK || has_text(log, "ulimit -n") ||
                        has_text(log, "Too many open files"))
                << spare << " to spare: " << log;
            EXPECT_LE(lines_in(log), 2U) << log;
        }
        EXPECT_OK(status);
    });
}

// Whichever side is short, each message arrives in the end or its sender is told.
TEST_P(Descriptors, ShortageLosesNothingAndDoesNotSpin)
{
    for (size_t spare : {0, 1, 2}) {
        auto side = [=](bool is_short) {
            return [=](const Channel &other) {
                Node node(Options().wakeup());
                other.tell(node.address());
                const Bytes address = other.listen(), out = pattern(8, 1);
                unsigned wakeups = 0;
                const std::string log = stderr_of([&] {
                    auto shortage = is_short ? std::make_unique<Shortage>(spare) : nullptr;
                    barrier(other);
                    Op &sent = tag_send_sync(node.connect(address, HANDLED), out, 1);
                    for (double end = seconds_now() + 0.1; seconds_now() < end; usleep(100))
                        wakeups += ucp_worker_progress(node.worker) != 0;
                    shortage.reset();
                    Bytes in(8);
                    Op &received = tag_recv(node, in, 1);
                    other.tell({sent.wait() == UCS_OK});
                    EXPECT_TRUE(!hear(other).at(0) || received.wait() == UCS_OK);
                    barrier(other);
                });
                EXPECT_LT(wakeups, 60U);
                EXPECT_LE(lines_in(log), 3U) << log;
                exchange(node.connect(node), node);
            };
        };
        two_processes(side(true), side(false));
    }
}

// Gives the socket address of a listener on loopback that accepts everybody.
Bytes listen_on(Node &node)
{
    sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
    ucp_listener_params_t params = {};
    params.field_mask =
        UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER;
    params.sockaddr = {reinterpret_cast<sockaddr *>(&address), sizeof(address)};
    params.accept_handler.cb = [](ucp_ep_h, void *) {};
    ucp_listener_h listener;
    ucp_listener_attr_t bound = {UCP_LISTENER_ATTR_FIELD_SOCKADDR, {}};
    require_ok(ucp_listener_create(node.worker, &params, &listener), "a listener");
    require_ok(ucp_listener_query(listener, &bound), "its address");
    const auto *bytes = reinterpret_cast<uint8_t *>(&bound.sockaddr);
    return {bytes, bytes + sizeof(address)};
}

ucp_ep_params_t client_of(const Bytes &address)
{
    ucp_ep_params_t params = {};
    params.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS;
    params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
    params.sockaddr = {reinterpret_cast<const sockaddr *>(address.data()), sizeof(sockaddr_in)};
    return params;
}

TEST(Defaults, ClientThatHandlesErrorsGetsShm)
{
    Side server = [](const Channel &other) {
        Node node;
        other.tell(listen_on(node));
        recv_pattern(node, MiB, 1);
        barrier(other);
    };
    Side client = [](const Channel &other) {
        const Bytes address = other.listen();
        Node node;
        Endpoint &ep = node.try_connect(client_of(address), HANDLED);
        send_pattern(ep, MiB, 1);
        EXPECT_EQ(std::vector<std::string>{"shm"}, ep.transports());
        barrier(other);
    };
    two_processes(server, client);
}

TEST(Limit, ListenerOutlastsMoreSilentClientsThanDescriptors)
{
    Side server = [](const Channel &other) {
        Node node;
        const Bytes address = listen_on(node);
        stderr_of([&] {
            Shortage shortage(40);
            other.tell(address);
            recv_pattern(node, 8, 1);
        });
        barrier(other);
    };
    Side clients = [](const Channel &other) {
        const Bytes address = other.listen();
        const ucp_ep_params_t params = client_of(address);
        for (int i = 0; i < 64; i++)
            ASSERT_EQ(0, connect(socket(AF_INET, SOCK_STREAM, 0), params.sockaddr.addr,
                                 params.sockaddr.addrlen));
        Node node;
        send_pattern(node.try_connect(params, HANDLED), 8, 1);
        barrier(other);
    };
    two_processes(server, clients);
}

} // namespace
