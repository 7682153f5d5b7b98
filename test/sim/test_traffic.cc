// What the adapter does when it is driven correctly, with and without faults.
#include "fixture.h"

#include <arpa/inet.h>
#include <poll.h>

#include <algorithm>
#include <array>

TEST_F(Sim, DataAndPsnsAtEveryMtuBoundary)
{
    for (ibv_mtu code : {IBV_MTU_256, IBV_MTU_1024}) {
        QpOptions options;

        options.mtu = code;
        options.psn = PSN_MASK - 20;

        Pair p(this, options);
        uint32_t mtu = 128 << code, psn = options.psn;

        for (uint32_t size : {0U, mtu - 1, mtu, mtu + 1, 3 * mtu, 300001U}) {
            Bytes message = pattern(size, size);

            fill_pattern(a.memory, size, size);
            p.rx.receive(b.memory + MiB, MiB, b.mr->lkey);
            p.tx.post(send(size));
            p.tx.post(write(size));
            p.tx.post(Wqe(MLX5_OPCODE_NOP));
            ASSERT_EQ(Results(3, OK), p.tx.results());
            EXPECT_EQ(size, be32toh(p.rx.cqes().at(0).byte_cnt));
            EXPECT_TRUE(holds(b.memory + MiB, message));
            EXPECT_TRUE(holds(b.memory, message));
            memset(a.memory, 0, size);
            p.tx.post(read(size));
            ASSERT_EQ(Results{OK}, p.tx.results());
            EXPECT_TRUE(holds(a.memory, message));
            psn = (psn + 3 * std::max((size + mtu - 1) / mtu, 1U)) & PSN_MASK;
            EXPECT_EQ(psn, p.tx.query().sq_psn);
            EXPECT_EQ(psn, p.rx.query().rq_psn);
        }
    }
}

TEST_F(Sim, InlineAndGatheredDataAroundTheRing)
{
    Pair p(this);

    fill_pattern(a.memory, 2000, 1);
    for (unsigned i = 0; i < p.tx.dv.sq.wqe_cnt; i++) {
        Bytes header = pattern(100, i);

        p.tx.post(from_a(to_b(MLX5_OPCODE_RDMA_WRITE).text(header), 2000));
        ASSERT_EQ(Results{OK}, p.tx.results());
        ASSERT_TRUE(holds(b.memory, header));
        ASSERT_TRUE(holds(b.memory + 100, pattern(2000, 1)));
    }
}

TEST_F(Sim, ImmediatesAndPayloadsInTheCqe)
{
    Pair p(this);
    Wqe small = Wqe(MLX5_OPCODE_SEND_IMM, 0).text(pattern(32, 1));

    small.immediate = 77;
    p.rx.receive(b.memory, 64, b.mr->lkey);
    p.rx.receive(b.memory, 0, b.mr->lkey);
    p.tx.post(small);
    p.tx.post(from_a(to_b(MLX5_OPCODE_RDMA_WRITE_IMM, 64), 5000));
    EXPECT_EQ(Results{OK}, p.tx.results()) << "only the second is signalled";

    auto cqes = p.rx.cqes();

    ASSERT_EQ(2U, cqes.size());
    EXPECT_EQ(MLX5_CQE_RESP_SEND_IMM << 4 | MLX5_INLINE_SCATTER_32, cqes[0].op_own);
    EXPECT_EQ(77U, cqes[0].imm_inval_pkey);
    EXPECT_TRUE(holds(cqes.data(), pattern(32, 1)));
    EXPECT_TRUE(holds(b.memory, Bytes(32)));
    EXPECT_EQ(MLX5_CQE_RESP_WR_IMM << 4, cqes[1].op_own);
    EXPECT_EQ(5000U, be32toh(cqes[1].byte_cnt));
}

TEST_F(Sim, Atomics)
{
    Pair p(this);
    auto *target = (uint64_t *)b.memory, *result = (uint64_t *)a.memory;

    *target = 40;
    p.tx.post(add(2));
    p.tx.post(from_a(to_b(MLX5_OPCODE_ATOMIC_CS).operands(7, 41), 8));
    EXPECT_EQ(Results(2, OK), p.tx.results());
    EXPECT_EQ(42U, *target);
    p.tx.post(from_a(to_b(MLX5_OPCODE_ATOMIC_CS).operands(7, 42), 8));
    p.tx.post(from_a(to_b(MLX5_OPCODE_ATOMIC_FA, 4).operands(1), 8));
    EXPECT_EQ((Results{OK, INVALID_REQUEST}), p.tx.results());
    EXPECT_EQ(7U, *target);
    EXPECT_EQ(42U, *result);
}

TEST_F(Sim, ReceiverNotReady)
{
    QpOptions impatient;

    impatient.rnr_retry = 2;

    Pair p(this), q(this, impatient);
    int64_t before = weft_sim("count of=rnrs");

    weft_sim("pause");
    q.tx.post(send(100));
    q.tx.post(send(100));
    weft_sim("step count=100");
    EXPECT_EQ(3, weft_sim("count of=rnrs") - before);
    EXPECT_EQ((Results{MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR, FLUSHED}), q.tx.results());
    p.tx.post(send(100));
    EXPECT_EQ(100, weft_sim("step count=100"));
    EXPECT_EQ(0U, p.rx.query().rq_psn);
    p.rx.receive(b.memory, 100, b.mr->lkey);
    weft_sim("resume");
    spin_until([&] { return p.tx.results() == Results{OK}; }, "the retried send");
}

TEST_F(Sim, DatagramsAndTheirLimits)
{
    Pair p(this, {UD});
    mlx5_wqe_av av = vector_to(p.tx, p.rx), wrong = av;
    auto datagram = [&](const mlx5_wqe_av &to, uint32_t size) {
        p.tx.post(from_a(Wqe(MLX5_OPCODE_SEND).add(to), size));
        return p.tx.results();
    };

    wrong.key.qkey.qkey++;
    fill_pattern(a.memory, 1024, 1);
    EXPECT_EQ(Results{OK}, datagram(av, 8)) << "no receive";
    p.rx.receive(b.memory, 8192, b.mr->lkey);
    EXPECT_EQ(Results{OK}, datagram(wrong, 8));
    EXPECT_EQ(Results{OK}, datagram(av, 1025)) << "over the receiver's MTU";
    EXPECT_EQ(Results{}, p.rx.results());
    EXPECT_EQ(Results{OK}, datagram(av, 1024));

    mlx5_cqe64 cqe = p.rx.cqes().at(0);

    EXPECT_EQ(1064U, be32toh(cqe.byte_cnt));
    EXPECT_EQ(p.tx.qp->qp_num, be32toh(cqe.flags_rqpn) & 0xffffff);
    EXPECT_TRUE(holds(b.memory + 40, pattern(1024, 1)));
    if (b.port.link_layer == IBV_LINK_LAYER_ETHERNET) {
        ibv_wc wc = {};
        ibv_ah_attr back;

        wc.wc_flags = IBV_WC_GRH;
        ASSERT_EQ(0, ibv_init_ah_from_wc(b.context, 1, &wc, (ibv_grh *)b.memory, &back));
        EXPECT_EQ(a.address().grh.dgid.global.interface_id, back.grh.dgid.global.interface_id);
    }
    EXPECT_EQ(Results{MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR}, datagram(av, 4097));
    EXPECT_EQ(IBV_QPS_SQE, p.tx.query().qp_state);
}

TEST_F(Sim, DcTargetOutlivesItsSendersFaults)
{
    QpOptions target{DCT};

    target.srq = b.new_srq();

    Pair p(this, {DCI}, target);
    mlx5_wqe_av av = vector_to(p.tx, p.rx), wrong = av;
    auto restart = [&] {
        ASSERT_EQ(0, p.tx.modify(IBV_QPS_RESET, 0));
        p.tx.start({}, 0);
    };

    wrong.key.dc_key++;
    fill_pattern(a.memory, 5000, 1);
    p.rx.receive(b.memory + MiB, 5000, b.mr->lkey);
    p.rx.receive(b.memory, 5000, b.mr->lkey);
    p.tx.post(from_a(Wqe(MLX5_OPCODE_SEND).add(wrong), 5000));
    p.tx.post(Wqe(MLX5_OPCODE_NOP));
    EXPECT_EQ((Results{REMOTE_ACCESS, FLUSHED}), p.tx.results());
    restart();
    weft_sim("fail type=dc psn=2");
    p.tx.post(from_a(Wqe(MLX5_OPCODE_SEND).add(av), 5000));
    EXPECT_EQ(Results{RETRIES_EXCEEDED}, p.tx.results());
    EXPECT_EQ(Results{MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR}, p.rx.results());
    restart();
    p.tx.post(from_a(Wqe(MLX5_OPCODE_SEND).add(av), 5000));
    EXPECT_EQ(Results{OK}, p.tx.results());
    EXPECT_EQ(1, be16toh(p.rx.cqes().at(0).wqe_counter));
    EXPECT_TRUE(holds(b.memory, pattern(5000, 1)));
}

TEST_F(Sim, SrqLimit)
{
    QpOptions shared;
    ibv_srq_attr limit = {0, 0, 2};

    shared.srq = b.new_srq();

    Pair p(this, {}, shared);

    for (int i = 0; i < 3; i++)
        p.rx.receive(b.memory, 8, b.mr->lkey);
    ASSERT_EQ(0, ibv_modify_srq(shared.srq, &limit, IBV_SRQ_LIMIT));
    for (const Results &events : {Results{}, Results{IBV_EVENT_SRQ_LIMIT_REACHED}, Results{}}) {
        p.tx.post(send(8));
        EXPECT_EQ(Results{OK}, p.tx.results());
        EXPECT_EQ(events, b.events());
    }
}

TEST_F(Sim, CompletionEvents)
{
    ibv_comp_channel *channel = b.own(ibv_create_comp_channel(b.context), ibv_destroy_comp_channel);
    QpOptions receiver;

    receiver.cq = b.new_cq(16, channel);

    Pair p(this, {}, receiver);
    auto deliver = [&](uint8_t flags) {
        p.rx.receive(b.memory, 8, b.mr->lkey);
        p.tx.post(Wqe(MLX5_OPCODE_SEND, flags));
    };
    auto event = [&] {
        pollfd readable = {channel->fd, POLLIN, 0};
        ibv_cq *cq;
        void *unused;

        weft_sim("sync");
        if (poll(&readable, 1, 0) == 0 || ibv_get_cq_event(channel, &cq, &unused) != 0)
            return false;
        ibv_ack_cq_events(cq, 1);
        return cq == receiver.cq;
    };

    deliver(0);
    EXPECT_FALSE(event()) << "not armed";
    ibv_req_notify_cq(receiver.cq, 0);
    EXPECT_TRUE(event()) << "armed behind an unread CQE";
    ibv_req_notify_cq(receiver.cq, 1);
    deliver(0);
    EXPECT_FALSE(event()) << "not solicited";
    deliver(MLX5_WQE_CTRL_SOLICITED);
    EXPECT_TRUE(event());
    // Destroying the CQ must not wait for this unread event.
    ibv_req_notify_cq(receiver.cq, 0);
    weft_sim("sync");
}

TEST_F(Sim, FailureInMidMessageFreezesBothPsns)
{
    QpOptions options, shared;

    options.psn = shared.psn = PSN_MASK - 1;
    shared.srq = b.new_srq();

    Pair p(this, options, shared);

    fill_pattern(a.memory, 4096, 1);
    weft_sim("fail qp=%u psn=1", p.tx.qp->qp_num);
    p.tx.post(write(0));
    p.tx.post(write(4096));
    p.tx.post(Wqe(MLX5_OPCODE_NOP, 0));
    EXPECT_EQ((Results{OK, RETRIES_EXCEEDED, FLUSHED}), p.tx.results());
    EXPECT_TRUE(holds(b.memory, slice(pattern(4096, 1), 0, 2048)));
    EXPECT_TRUE(holds(b.memory + 2048, Bytes(2048)));
    ASSERT_EQ(0, p.rx.modify(IBV_QPS_ERR, 0));
    EXPECT_EQ(1U, p.tx.query().sq_psn);
    EXPECT_EQ(1U, p.rx.query().rq_psn);
    EXPECT_EQ(Results{IBV_EVENT_QP_LAST_WQE_REACHED}, b.events());

    uint32_t query[4] = {htonl(0x50b << 16), 0, htonl(p.rx.qp->qp_num)}, context[68];

    ASSERT_EQ(0, mlx5dv_devx_qp_query(p.rx.qp, query, sizeof(query), context, sizeof(context)));
    EXPECT_EQ(1U, ntohl(context[43]) & PSN_MASK) << "the firmware's next_rcv_psn";
}

TEST_F(Sim, LostAcksLeaveDeliveredWorkOutstanding)
{
    QpOptions options;

    options.timeout = 31;

    Pair p(this, options);
    auto post_three = [&] {
        p.rx.receive(b.memory + MiB, 2048, b.mr->lkey);
        p.rx.receive(b.memory + MiB, 2048, b.mr->lkey);
        p.tx.post(send(2048));
        p.tx.post(add(1));
        p.tx.post(send(0));
    };

    weft_sim("lose-acks");
    post_three();
    EXPECT_EQ(Results{}, p.tx.results());
    EXPECT_EQ(4U, p.rx.query().rq_psn);
    weft_sim("clear");
    weft_sim("step count=100");
    EXPECT_EQ(Results(3, OK), p.tx.results());
    EXPECT_EQ(Results(2, OK), p.rx.results());
    EXPECT_EQ(1U, *(uint64_t *)b.memory) << "the retry must not repeat the atomic";

    weft_sim("lose-acks");
    post_three();
    weft_sim("step count=1000");
    EXPECT_EQ((Results{RETRIES_EXCEEDED, FLUSHED, FLUSHED}), p.tx.results());
    EXPECT_EQ(Results(2, OK), p.rx.results());
    EXPECT_EQ(2U, *(uint64_t *)b.memory);
}

TEST_F(Sim, RandomLossIsRepaired)
{
    QpOptions options;

    options.timeout = 1;

    Pair p(this, options);
    int64_t before = weft_sim("count of=retries");

    weft_sim("drop rate=5%%");
    weft_sim("lose-acks rate=0.05");
    for (unsigned round = 1; round <= 15; round++) {
        size_t completed = 0;

        fill_pattern(a.memory, 20000, round);
        p.rx.receive(b.memory + MiB, 20000, b.mr->lkey);
        p.tx.post(send(20000));
        p.tx.post(to_b(MLX5_OPCODE_ATOMIC_FA).operands(1).data(a.memory + 2 * MiB, 8, a.mr->lkey));
        p.tx.post(to_b(MLX5_OPCODE_RDMA_READ, MiB).data(a.memory + MiB, 20000, a.mr->lkey));
        spin_until(
            [&] {
                for (int result : p.tx.results()) {
                    EXPECT_EQ(OK, result);
                    completed++;
                }
                return completed == 3;
            },
            "three completions");
        ASSERT_EQ(Results{OK}, p.rx.results());
        ASSERT_TRUE(holds(a.memory + MiB, pattern(20000, round)));
        ASSERT_EQ(round, *(uint64_t *)b.memory);
    }
    EXPECT_GT(weft_sim("count of=retries"), before);
}

// sim.tap also runs this one with faults from the command line.
TEST_F(Sim, LongWrite)
{
    Pair p(this);

    fill_pattern(a.memory, MiB, 1);
    p.tx.post(write(MiB));
    spin_until([&] { return p.tx.results() == Results{OK}; }, "the write");
    EXPECT_TRUE(holds(b.memory, pattern(MiB, 1)));
}

TEST_F(Sim, StepsAndDelays)
{
    Pair p(this);

    weft_sim("pause");
    p.tx.post(write(3000));
    for (uint32_t packets = 0; packets < 3; packets++) {
        EXPECT_EQ(packets, p.rx.query().rq_psn);
        EXPECT_EQ(1, weft_sim("step"));
    }
    EXPECT_EQ(0, weft_sim("step"));
    EXPECT_EQ(Results{OK}, p.tx.results());

    double start = seconds_now();

    weft_sim("resume");
    weft_sim("delay us=20000");
    p.tx.post(write(8));
    spin_until([&] { return p.tx.results() == Results{OK}; }, "the delayed write");
    EXPECT_GT(seconds_now() - start, 0.019);
}

TEST_F(Sim, PortDownAndUp)
{
    Pair p(this);
    ibv_port_attr port;

    weft_sim("port-down adapter=mlx5_1");
    ibv_query_port(b.context, 1, &port);
    EXPECT_EQ(IBV_PORT_DOWN, port.state);
    weft_sim("ack-timeout us=60000000");
    p.tx.post(write(8));
    EXPECT_EQ(Results{}, p.tx.results());
    weft_sim("port-up adapter=1");
    weft_sim("step count=10");
    EXPECT_EQ(Results{OK}, p.tx.results());
    EXPECT_EQ((Results{IBV_EVENT_PORT_ERR, IBV_EVENT_PORT_ACTIVE}), b.events());
    EXPECT_EQ(Results{}, a.events());
}

TEST_F(Sim, KilledQpFlushesItsReceives)
{
    Pair p(this);

    p.rx.receive(b.memory, 8, b.mr->lkey);
    EXPECT_EQ(p.rx.qp->qp_num, weft_sim("kill adapter=1"));
    p.rx.receive(b.memory, 8, b.mr->lkey);
    EXPECT_EQ(Results(2, FLUSHED), p.rx.results());
    EXPECT_EQ(Results{IBV_EVENT_QP_FATAL}, b.events());
}

TEST_F(Sim, StoppedPeerIsServedAndKilledPeerIsGone)
{
    struct Target {
        uint32_t qpn, key;
        uint8_t *address;
    };
    int64_t qps = weft_sim("count of=qps");
    Qp tx(a);
    ibv_ah_attr path = a.address();
    Child peer([&](const Channel &parent) {
        Adapter own(0);
        Qp rx(own);
        Target target = {rx.qp->qp_num, own.mr->rkey, own.memory};

        rx.start(path, tx.qp->qp_num);
        fill_pattern(own.memory, 9000, 5);
        parent.tell(Bytes((uint8_t *)&target, (uint8_t *)(&target + 1)));
        parent.listen();
    });
    Target target = *(Target *)peer.listen().data();
    Wqe fetch = from_a(Wqe(MLX5_OPCODE_RDMA_READ).remote(target.address, target.key), 9000);

    tx.start(path, target.qpn);
    peer.pause();
    tx.post(fetch);
    EXPECT_EQ(Results{OK}, tx.results());
    EXPECT_TRUE(holds(a.memory, pattern(9000, 5)));
    peer.kill();
    weft_sim("ack-timeout us=10");
    tx.post(fetch);
    spin_until([&] { return tx.results() == Results{RETRIES_EXCEEDED}; }, "the error");
    spin_until([&] { return weft_sim("count of=qps") == qps + 1; }, "the peer's QP to go");
}

class Mmo : public Sim
{
protected:
    // Firmware commands are arrays of big-endian words.
    using Command = std::array<uint32_t, 72>;

    static uint32_t create(Adapter &adapter, Command in)
    {
        uint32_t out[20] = {};

        std::transform(in.begin(), in.end(), in.begin(), htonl);

        auto *object = mlx5dv_devx_obj_create(adapter.context, &in, sizeof(in), out, sizeof(out));

        if (object)
            adapter.own(object, mlx5dv_devx_obj_destroy);
        return object ? be32toh(out[2]) << 8 : 0;
    }

    static uint32_t pdn(const Adapter &adapter)
    {
        mlx5dv_pd pd = {};
        mlx5dv_obj layout = {};

        layout.pd = {adapter.pd, &pd};
        mlx5dv_init_obj(&layout, MLX5DV_OBJ_PD);
        return pd.pdn;
    }

    static __be64 image_guid(const Adapter &adapter)
    {
        ibv_device_attr attr = {};

        ibv_query_device(adapter.context, &attr);
        return attr.sys_image_guid;
    }

    // A KSM key over the first 4 MiB.
    static uint32_t indirect_key(Adapter &owner)
    {
        Command in = {0x200 << 16};

        in[4] = 0x3f00; // all rights but atomics, and the mode
        in[5] = 0xffffff00;
        in[7] = pdn(owner);
        in[8] = in[70] = (uintptr_t)owner.memory >> 32;
        in[9] = in[71] = (uintptr_t)owner.memory;
        in[11] = 4 * MiB;
        in[17] = in[24] = 1;
        in[18] = 30;
        in[69] = owner.mr->lkey;
        return create(owner, in);
    }

    static int open_to_others(Adapter &owner, uint32_t key, uint32_t token)
    {
        uint32_t in[16] = {htonl(0xb16 << 16)}, out[4];

        in[4] = htonl(0xff01);
        in[5] = htonl(key >> 8);
        in[8] = htonl(token);
        return mlx5dv_devx_general_cmd(owner.context, in, sizeof(in), out, sizeof(out));
    }

    static uint32_t alias(Adapter &user, const Adapter &owner, uint32_t key, uint32_t token)
    {
        uint32_t query[4] = {htonl(0x100 << 16), htonl(1)}, caps[8] = {};

        mlx5dv_devx_general_cmd(owner.context, query, sizeof(query), caps, sizeof(caps));

        Command in = {0xa00 << 16, 0xff01, 0, 1U << 31, be32toh(caps[5]) << 16, key >> 8};

        in[8] = token;
        in[16] = pdn(user);
        return create(user, in);
    }

    // Through libmlx5's own WQE builder.
    int copy(void *to, uint32_t to_key, const void *from, uint32_t from_key, size_t size)
    {
        QpOptions options;

        options.mmo = true;
        options.domain = a.pd;

        Qp qp(a, options);
        ibv_qp_ex *extended = ibv_qp_to_qp_ex(qp.qp);

        qp.start(a.address(), qp.qp->qp_num);
        ibv_wr_start(extended);
        extended->wr_flags = IBV_SEND_SIGNALED;
        mlx5dv_wr_memcpy(mlx5dv_qp_ex_from_ibv_qp_ex(extended), to_key, (uintptr_t)to, from_key,
                         (uintptr_t)from, size);
        EXPECT_EQ(0, ibv_wr_complete(extended));

        int result = qp.results().at(0);

        EXPECT_EQ(0U, qp.query().sq_psn);
        return result;
    }
};

TEST_F(Mmo, CopiesWithinOnePd)
{
    uint32_t key = a.mr->lkey;

    fill_pattern(a.memory, 2 * MiB, 1);
    EXPECT_EQ(OK, copy(a.memory + 2 * MiB + 1, key, a.memory, key, 2 * MiB));
    EXPECT_TRUE(holds(a.memory + 2 * MiB + 1, pattern(2 * MiB, 1)));
    EXPECT_EQ(LOCAL_PROTECTION, copy(b.memory, b.mr->lkey, a.memory, key, 8));
}

TEST_F(Mmo, ReachesAnotherContextThroughAnAlias)
{
    uint32_t key = a.mr->lkey, theirs;
    uint8_t *memory;

    {
        Adapter owner(0);
        uint32_t exported = indirect_key(owner);

        memory = owner.memory;
        ASSERT_NE(0U, exported);
        EXPECT_EQ(0U, alias(a, owner, exported, 0)) << "not opened yet";
        ASSERT_EQ(0, open_to_others(owner, exported, 99));
        EXPECT_EQ(0U, alias(a, owner, exported, 98)) << "wrong token";
        EXPECT_EQ(image_guid(b) == image_guid(owner), alias(b, owner, exported, 99) != 0);
        ASSERT_NE(0U, theirs = alias(a, owner, exported, 99));

        fill_pattern(a.memory, MiB, 1);
        EXPECT_EQ(OK, copy(memory + 3, theirs, a.memory, key, MiB));
        EXPECT_TRUE(holds(memory + 3, pattern(MiB, 1)));
        EXPECT_EQ(OK, copy(a.memory + MiB, key, memory + 3, theirs, MiB));
        EXPECT_TRUE(holds(a.memory + MiB, pattern(MiB, 1)));
        EXPECT_EQ(LOCAL_PROTECTION, copy(memory + 4 * MiB - 7, theirs, a.memory, key, 8));
        EXPECT_EQ(LOCAL_PROTECTION, copy(memory, exported, a.memory, key, 8));
    }
    EXPECT_EQ(LOCAL_PROTECTION, copy(memory, theirs, a.memory, key, 8)) << "the owner is gone";
}
