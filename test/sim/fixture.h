#pragma once

#include "driver.h"

using Results = std::vector<int>;

constexpr int OK = 0, FLUSHED = MLX5_CQE_SYNDROME_WR_FLUSH_ERR,
              LOCAL_PROTECTION = MLX5_CQE_SYNDROME_LOCAL_PROT_ERR,
              REMOTE_ACCESS = MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR,
              INVALID_REQUEST = MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR,
              RETRIES_EXCEEDED = MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;

// Takes the violations so far, and checks that the first mentions the words.
inline testing::AssertionResult reported(const char *words)
{
    weft_sim_answer answer = weft_sim_ask("take-violations");

    if (answer.value > 0 && strstr(answer.text, words))
        return testing::AssertionSuccess();
    return testing::AssertionFailure() << answer.value << " violations: " << answer.text;
}

// Runs under `weft sim --mtu 4096,1024`. Adapter `a` sends to `b`.
class Sim : public testing::Test
{
protected:
    struct Pair {
        Pair(Sim *test, const QpOptions &options = {}) : Pair(test, options, options)
        {
        }

        Pair(Sim *test, const QpOptions &ours, const QpOptions &theirs)
            : tx(test->a, ours), rx(test->b, theirs)
        {
            connect(tx, rx);
        }

        Qp tx, rx;
    };

    void TearDown() override
    {
        for (const char *command : {"clear", "resume", "port-up adapter=1", "ack-timeout us=0"})
            EXPECT_EQ(0, weft_sim("%s", command));
        EXPECT_EQ(0, weft_sim("take-violations"));
    }

    // Appends the start of a's memory, unless the size is 0.
    Wqe from_a(Wqe wqe, uint32_t size) const
    {
        return size ? wqe.data(a.memory, size, a.mr->lkey) : wqe;
    }

    Wqe to_b(uint8_t opcode, size_t offset = 0) const
    {
        return Wqe(opcode).remote(b.memory + offset, b.mr->rkey);
    }

    Wqe send(uint32_t size) const
    {
        return from_a(Wqe(MLX5_OPCODE_SEND), size);
    }

    Wqe write(uint32_t size) const
    {
        return from_a(to_b(MLX5_OPCODE_RDMA_WRITE), size);
    }

    Wqe read(uint32_t size) const
    {
        return from_a(to_b(MLX5_OPCODE_RDMA_READ), size);
    }

    Wqe add(uint64_t value) const
    {
        return from_a(to_b(MLX5_OPCODE_ATOMIC_FA).operands(value), 8);
    }

    Adapter a{0}, b{1};
};
