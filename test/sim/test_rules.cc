// Each test breaks a rule, and sees hardware's error or the adapter's report.
#include "fixture.h"

#include <sched.h>
#include <sys/shm.h>
#include <sys/time.h>
#include <sys/wait.h>

#include <chrono>
#include <thread>

class Rules : public Sim
{
protected:
    // How a WQE ends on a fresh connection.
    int outcome(const Wqe &wqe, const QpOptions &receiver = {})
    {
        Pair p(this, {}, receiver);

        p.tx.post(wqe);
        return p.tx.results().at(0);
    }

    int write_from(const void *address, const ibv_mr *mr)
    {
        return outcome(to_b(MLX5_OPCODE_RDMA_WRITE).data(address, 8, mr->lkey));
    }
};

TEST_F(Rules, TransitionsAndMasks)
{
    constexpr int PORT = IBV_QP_PORT | IBV_QP_PKEY_INDEX, INIT = PORT | IBV_QP_ACCESS_FLAGS;
    Qp rc(a), dci(a, {DCI});
    ibv_qp_attr attr = {};

    EXPECT_EQ(EINVAL, rc.modify(IBV_QPS_INIT, INIT, attr)) << "port 0";
    attr.port_num = 1;
    EXPECT_EQ(EINVAL, rc.modify(IBV_QPS_RTS, 0));
    EXPECT_EQ(EINVAL, rc.modify(IBV_QPS_ERR, 0));
    EXPECT_EQ(EINVAL, rc.modify(IBV_QPS_INIT, PORT, attr));
    EXPECT_EQ(EINVAL, rc.modify(IBV_QPS_INIT, INIT | IBV_QP_QKEY, attr));
    EXPECT_EQ(EINVAL, dci.modify(IBV_QPS_INIT, INIT, attr));
    EXPECT_EQ(IBV_QPS_RESET, rc.query().qp_state);
    EXPECT_EQ(0, rc.modify(IBV_QPS_INIT, INIT, attr));
    EXPECT_EQ(0, dci.modify(IBV_QPS_INIT, PORT, attr));
    EXPECT_EQ(EBUSY, ibv_destroy_cq(rc.qp->send_cq));

    rc.post(send(8));
    EXPECT_TRUE(reported("before it is ready"));
}

TEST_F(Rules, RemoteKeyRangeRightAndPd)
{
    ibv_pd *other_pd = b.own(ibv_alloc_pd(b.context), ibv_dealloc_pd);
    auto write_to = [&](size_t offset, uint32_t key) {
        return outcome(from_a(Wqe(MLX5_OPCODE_RDMA_WRITE).remote(b.memory + offset, key), 2048));
    };
    uint32_t key = b.enroll(b.memory + 8, 4096)->rkey;
    uint32_t read_only = b.enroll(b.memory, 4096, IBV_ACCESS_REMOTE_READ)->rkey;
    QpOptions closed;

    closed.rights = IBV_ACCESS_REMOTE_WRITE;
    fill_pattern(a.memory, 2048, 1);
    EXPECT_EQ(REMOTE_ACCESS, write_to(8, key ^ 1));
    EXPECT_EQ(Results{IBV_EVENT_QP_ACCESS_ERR}, b.events());
    EXPECT_EQ(REMOTE_ACCESS, write_to(7, key));
    EXPECT_EQ(REMOTE_ACCESS, write_to(2057, key));
    EXPECT_EQ(REMOTE_ACCESS, write_to(0, read_only));
    EXPECT_EQ(REMOTE_ACCESS, write_to(0, b.enroll(b.memory, 4096, ALL_RIGHTS, other_pd)->rkey));
    EXPECT_EQ(REMOTE_ACCESS, outcome(read(8), closed));
    EXPECT_EQ(REMOTE_ACCESS, outcome(add(1), closed));
    EXPECT_TRUE(holds(b.memory, Bytes(8192)));
    EXPECT_EQ(OK, write_to(2056, key));
}

TEST_F(Rules, LocalKeyRangeRightAndPd)
{
    ibv_mr *read_only = a.enroll(a.memory, 64, 0);

    EXPECT_EQ(OK, write_from(a.memory + 56, read_only));
    EXPECT_EQ(LOCAL_PROTECTION, write_from(a.memory + 57, read_only));
    EXPECT_EQ(LOCAL_PROTECTION, write_from(b.memory, b.mr));
    EXPECT_EQ(LOCAL_PROTECTION,
              outcome(to_b(MLX5_OPCODE_RDMA_READ).data(a.memory, 8, read_only->lkey)));
}

TEST_F(Rules, ReceiveBufferTooSmallOrUnregistered)
{
    Pair p(this), q(this);

    p.rx.receive(b.memory, 99, b.mr->lkey);
    q.rx.receive(b.memory, 100, b.mr->lkey ^ 1);
    p.tx.post(send(100));
    EXPECT_EQ(Results{INVALID_REQUEST}, p.tx.results());
    EXPECT_EQ(Results{MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR}, p.rx.results());
    q.tx.post(send(100));
    EXPECT_EQ(Results{MLX5_CQE_SYNDROME_REMOTE_OP_ERR}, q.tx.results());
    EXPECT_EQ(Results{LOCAL_PROTECTION}, q.rx.results());
}

TEST_F(Rules, RegistrationNeedsPagesAndMemlock)
{
    static const char constant[] = "read-only";

    EXPECT_EQ(nullptr, ibv_reg_mr(a.pd, (void *)constant, 8, IBV_ACCESS_LOCAL_WRITE));
    EXPECT_EQ(EFAULT, errno);
    EXPECT_EQ(nullptr, ibv_reg_mr(a.pd, a.memory, 8, IBV_ACCESS_REMOTE_WRITE));
    EXPECT_EQ(EINVAL, errno);
    weft_sim("memlock bytes=%zu", 2 * Adapter::SIZE + MiB);
    a.enroll(a.memory, MiB);
    EXPECT_EQ(nullptr, ibv_reg_mr(b.pd, b.memory, 1, 0));
    EXPECT_EQ(ENOMEM, errno);
    weft_sim("memlock");
    b.enroll(b.memory, 1);
}

TEST_F(Rules, PathMtus)
{
    QpOptions smaller{RC, IBV_MTU_512}, too_large{RC, IBV_MTU_2048};

    EXPECT_EQ(OK, outcome(write(512), smaller));
    EXPECT_TRUE(reported("path MTU is 1024"));
    EXPECT_EQ(INVALID_REQUEST, outcome(write(513), smaller));
    EXPECT_TRUE(reported("path MTU is 1024"));

    Pair p(this, too_large);

    EXPECT_TRUE(reported("exceeds the port's 1024"));
}

TEST_F(Rules, MalformedWqes)
{
    Wqe overlong = Wqe(MLX5_OPCODE_SEND).text(Bytes(12));

    overlong.body[3]++;

    const std::pair<Wqe, const char *> cases[] = {
        {Wqe(0x3f), "opcode"},
        {Wqe(MLX5_OPCODE_RDMA_WRITE), "too few segments"},
        {overlong, "runs past"},
        {Wqe(MLX5_OPCODE_SEND).data(a.memory, 0, a.mr->lkey), "byte count of 0"},
        {to_b(MLX5_OPCODE_RDMA_READ).text(Bytes(8)), "inline"},
        {from_a(to_b(MLX5_OPCODE_ATOMIC_FA).operands(1), 4), "8 bytes"},
        {Wqe(MLX5_OPCODE_MMO), "not enabled"},
    };

    for (const auto &[wqe, words] : cases) {
        EXPECT_EQ(MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR, outcome(wqe)) << words;
        EXPECT_TRUE(reported(words));
    }
    for (auto [byte, words] : {std::pair{2, "index"}, {6, "another QP"}, {7, "size"}}) {
        Pair p(this);
        Bytes head = p.tx.write(send(8));

        ((uint8_t *)p.tx.dv.sq.buf)[byte] ^= 0x10;
        p.tx.record();
        p.tx.ring(head);
        EXPECT_TRUE(reported(words));
    }
}

TEST_F(Rules, SendQueueOverrun)
{
    Pair p(this);

    for (unsigned i = 0; i < p.tx.dv.sq.wqe_cnt; i++)
        p.tx.post(Wqe(MLX5_OPCODE_NOP, 0));
    weft_sim("sync");
    EXPECT_EQ(0, weft_sim("take-violations"));
    p.tx.post(Wqe(MLX5_OPCODE_NOP, 0));
    EXPECT_TRUE(reported("send queue overrun"));
}

TEST_F(Rules, ReceiveQueueOverrun)
{
    Pair p(this);

    p.rx.dv.dbrec[MLX5_RCV_DBR] = htobe32(p.rx.dv.rq.wqe_cnt + 1);
    p.tx.post(send(8));
    weft_sim("sync");
    EXPECT_TRUE(reported("receive queue overrun"));
}

TEST_F(Rules, CompletionQueueOverrun)
{
    QpOptions options;

    options.cq = a.new_cq(3);

    Pair p(this, options, {});

    for (unsigned i = 0; i <= p.tx.cq.cqe_cnt; i++)
        p.tx.post(Wqe(MLX5_OPCODE_NOP));
    EXPECT_EQ(Results(p.tx.cq.cqe_cnt, OK), p.tx.results());
    EXPECT_TRUE(reported("overrun"));
    EXPECT_EQ(Results{IBV_EVENT_CQ_ERR}, a.events());
}

TEST_F(Rules, RecordWithoutDoorbell)
{
    Pair p(this);

    p.tx.write(write(8));
    p.tx.record();
    spin_until([] { return usleep(50000), weft_sim("count of=violations") > 0; }, "the report");
    EXPECT_TRUE(reported("no register write"));
    EXPECT_EQ(Results{}, p.tx.results());
}

// A parent waits for vfork in the same state as for a page from a slow disk.
TEST_F(Rules, AThreadHeldUpBeforeItsDoorbellIsFine)
{
    Pair p(this);
    Bytes wqe = p.tx.write(write(8));
    Bytes stack(256 * KiB);

    p.tx.record();
    pid_t child = clone([](void *) { return usleep(3200000); }, stack.data() + stack.size(),
                        CLONE_VFORK | SIGCHLD, nullptr);

    ASSERT_EQ(child, waitpid(child, nullptr, 0));
    p.tx.ring(wqe);
    EXPECT_EQ(Results{OK}, p.tx.results());
}

TEST_F(Rules, DoorbellWithoutRecordOrOnAnotherPage)
{
    QpOptions plain;

    plain.domain = a.pd;

    Pair p(this), elsewhere(this, plain, {});
    Bytes wqe = p.tx.write(write(8));

    p.tx.ring(wqe);
    EXPECT_TRUE(reported("record stands at 0"));
    elsewhere.tx.ring(wqe);
    EXPECT_TRUE(reported("not on this page"));
}

TEST_F(Rules, BlueFlameCopyMustEqualItsWqe)
{
    Pair p(this);
    int64_t before = weft_sim("count of=blueflames");

    for (uint8_t damage : {0, 0, 1}) {
        Bytes wqe = p.tx.write(to_b(MLX5_OPCODE_RDMA_WRITE).text(pattern(90, p.tx.produced)));

        EXPECT_EQ(0, weft_sim("take-violations"));
        wqe[100] ^= damage;
        p.tx.record();
        p.tx.ring(wqe, true);
    }
    EXPECT_TRUE(reported("differs from it at byte 96"));
    EXPECT_EQ(2, weft_sim("count of=blueflames") - before);
}

// A copy that lands in the middle of a poll must not be blamed on the next doorbell in its half.
TEST_F(Rules, CopiesMixedWithPlainDoorbellsAreFine)
{
    Pair p(this);
    std::vector<Qp> idle; // make each poll of the page longer

    idle.reserve(64);
    while (idle.size() < 64)
        idle.emplace_back(a);

    auto post = [&](bool copy, uint8_t flags, unsigned pause) {
        Wqe wqe = to_b(MLX5_OPCODE_RDMA_WRITE).text(pattern(24, p.tx.produced));

        wqe.flags = flags;

        Bytes bytes = p.tx.write(wqe);

        p.tx.record();
        p.tx.ring(bytes, copy);
        for (auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(pause);
             std::chrono::steady_clock::now() < end;)
            ;
    };

    for (unsigned round = 0; round < 1000; round++) {
        post(false, 0, round % 50);
        post(true, 0, 0);
        post(false, 0, 80);
        post(false, MLX5_WQE_CTRL_CQ_UPDATE, 0);
        ASSERT_EQ(Results{OK}, p.tx.results());
    }
}

TEST_F(Rules, BlueFlameRegisterMustNotBeSharedBetweenThreads)
{
    QpOptions separate;

    separate.domain = a.new_domain();

    Pair first(this), own_register(this, separate, {}), same_register(this);
    auto post_in_thread = [&](Qp &qp) {
        std::thread([&] {
            Bytes wqe = qp.write(to_b(MLX5_OPCODE_RDMA_WRITE).text(pattern(8, qp.qp->qp_num)));

            qp.record();
            qp.ring(wqe, true);
        }).join();
        EXPECT_EQ(Results{OK}, qp.results());
    };

    post_in_thread(first.tx);
    post_in_thread(own_register.tx);
    EXPECT_EQ(0, weft_sim("take-violations"));
    post_in_thread(same_register.tx);
    EXPECT_TRUE(reported("shares a BlueFlame register"));
}

// libmlx5 shares its registers under a lock, so the checks must stay silent however it interleaves.
TEST_F(Rules, RegistersSharedUnderALockAreFine)
{
    std::vector<Pair> pairs;
    std::vector<std::thread> threads;
    QpOptions plain;

    plain.domain = a.pd;
    pairs.reserve(40);
    while (pairs.size() < 40)
        pairs.emplace_back(this, plain, QpOptions{});
    for (size_t first = 0; first < 4; first++)
        threads.emplace_back([&, first] {
            for (size_t i = first; i < 8000; i += 4) {
                ibv_qp *qp = pairs[i % 40].tx.qp;
                Bytes message = pattern(1 + i % 120, i);
                ibv_sge part = {(uintptr_t)message.data(), (uint32_t)message.size(), 0};
                ibv_send_wr request = {}, *bad;
                ibv_wc done[16];

                request.sg_list = &part;
                request.num_sge = 1;
                request.opcode = IBV_WR_RDMA_WRITE;
                request.send_flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED;
                request.wr.rdma = {(uintptr_t)b.memory, b.mr->rkey};
                spin_until(
                    [&] {
                        ibv_poll_cq(qp->send_cq, 16, done);
                        return ibv_post_send(qp, &request, &bad) == 0;
                    },
                    "room to post");
            }
        });
    for (std::thread &thread : threads)
        thread.join();
    weft_sim("sync");
    EXPECT_EQ(200U, pairs[39].rx.query().rq_psn);
}

TEST_F(Rules, RegistrationOfUnmappedMemory)
{
    const size_t page = getpagesize();
    const std::function<void(uint8_t *)> ways[] = {
        [&](uint8_t *at) { munmap(at, page), map_pages(page, at, MAP_FIXED_NOREPLACE); },
        [&](uint8_t *at) { map_pages(page, at, MAP_FIXED); },
        [&](uint8_t *at) { madvise(at, page, MADV_DONTNEED); },
        [&](uint8_t *at) { std::thread([&] { madvise(at, page, MADV_DONTNEED); }).join(); },
        [&](uint8_t *at) {
            munmap(mremap(at, page, MiB, MREMAP_MAYMOVE), MiB);
            map_pages(page, at, MAP_FIXED_NOREPLACE);
        },
    };

    for (const auto &replace : ways) {
        uint8_t *memory = map_pages(3 * page);
        ibv_mr *mr = a.enroll(memory, 3 * page);

        replace(memory + page);
        EXPECT_EQ(OK, write_from(memory + page - 8, mr));
        EXPECT_EQ(OK, write_from(memory + 2 * page, mr));
        EXPECT_EQ(LOCAL_PROTECTION, write_from(memory + page, mr));
        EXPECT_TRUE(reported("unmapped after it was registered"));
        EXPECT_EQ(OK, write_from(memory + page, a.enroll(memory, 3 * page)));
        munmap(memory, 3 * page);
    }
}

TEST_F(Rules, RegistrationOfDetachedSegment)
{
    int id = shmget(IPC_PRIVATE, MiB, 0600);
    auto *memory = (uint8_t *)shmat(id, nullptr, 0);
    ibv_mr *mr = a.enroll(memory, MiB);

    shmctl(id, IPC_RMID, nullptr);
    shmdt(memory);
    map_pages(MiB, memory, MAP_FIXED_NOREPLACE);
    EXPECT_EQ(LOCAL_PROTECTION, write_from(memory + MiB - 8, mr));
    EXPECT_TRUE(reported("unmapped after it was registered"));
    munmap(memory, MiB);
}

TEST_F(Rules, RegistrationOfTrimmedHeap)
{
    const intptr_t size = 256 * KiB;
    uint8_t *memory = (uint8_t *)sbrk(2 * size) + size;
    ibv_mr *mr = a.enroll(memory, size);

    sbrk(-2 * size);
    sbrk(2 * size);
    EXPECT_EQ(LOCAL_PROTECTION, write_from(memory, mr));
    EXPECT_TRUE(reported("unmapped after it was registered"));
}

TEST_F(Rules, SignalsDoNotInterruptUnmaps)
{
    Child child([](const Channel &) {
        const itimerval often = {{0, 100}, {0, 100}}, never = {};
        const size_t page = getpagesize();
        struct sigaction no_restart = {};

        no_restart.sa_handler = [](int) {};
        sigaction(SIGALRM, &no_restart, nullptr);
        setitimer(ITIMER_REAL, &often, nullptr);
        for (int i = 0; i < 500; i++) {
            uint8_t *memory = map_pages(2 * page);

            require(map_pages(page, memory, MAP_FIXED) == memory, "mmap");
            require(madvise(memory, page, MADV_DONTNEED) == 0, "madvise");
            require(mremap(memory, 2 * page, page, 0) == memory, "mremap");
            require(munmap(memory, page) == 0, "munmap");
        }
        setitimer(ITIMER_REAL, &never, nullptr);
    });

    EXPECT_TRUE(child.succeeded());
}

TEST_F(Rules, AChildsUnmapDoesNotConcernItsParent)
{
    Child child([&](const Channel &) { munmap(a.memory, Adapter::SIZE); });

    ASSERT_TRUE(child.succeeded());
    EXPECT_EQ(OK, write_from(a.memory, a.mr));
}
