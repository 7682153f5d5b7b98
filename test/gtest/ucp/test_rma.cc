// Memory keys, put, get, atomics, fence and flush.
#include "ucp/fixture.h"

#include <algorithm>
#include <sys/mman.h>

namespace
{

constexpr ucp_atomic_op_t OPCODES[] = {UCP_ATOMIC_OP_ADD, UCP_ATOMIC_OP_SWAP, UCP_ATOMIC_OP_CSWAP,
                                       UCP_ATOMIC_OP_AND, UCP_ATOMIC_OP_OR,   UCP_ATOMIC_OP_XOR};

// In compare-and-swap, the operand is compared and the reply buffer brings the new value.
uint64_t outcome(ucp_atomic_op_t opcode, uint64_t old, uint64_t operand, uint64_t reply)
{
    switch (opcode) {
    case UCP_ATOMIC_OP_ADD:
        return old + operand;
    case UCP_ATOMIC_OP_SWAP:
        return operand;
    case UCP_ATOMIC_OP_CSWAP:
        return old == operand ? reply : old;
    case UCP_ATOMIC_OP_AND:
        return old & operand;
    case UCP_ATOMIC_OP_OR:
        return old | operand;
    default:
        return old ^ operand;
    }
}

Bytes word(uint64_t value, size_t width)
{
    Bytes bytes(width);
    memcpy(bytes.data(), &value, width);
    return bytes;
}

class Rma : public PairTest
{
protected:
    // The target's view of the region is checked in full after every step.
    void put_and_get(const Region &region, size_t length, const std::vector<size_t> &sizes)
    {
        Remote remote(*ep, region.describe());
        ASSERT_OK(remote.status);
        Bytes model = pattern(length, 0);
        std::copy(model.begin(), model.end(), region.memory);
        for (size_t size : sizes) {
            size_t offset = size % 2 ? std::min<size_t>(3, length - size) : length - size;
            SCOPED_TRACE(testing::Message() << size << " bytes at " << offset);
            Bytes out = pattern(size, size + 1), in = blank(size);
            std::copy(out.begin(), out.end(), model.begin() + offset);
            ASSERT_OK(put(*ep, out, remote.base + offset, remote.key).wait());
            fill_pattern(out.data(), size, size + 2);
            ASSERT_OK(flush(*ep).wait());
            ASSERT_TRUE(holds(region.memory, model));
            ASSERT_OK(get(*ep, in, remote.base + offset, remote.key).wait());
            ASSERT_TRUE(same(slice(model, offset, size), in));
        }
    }

    // `post` does the operation and waits for its reply, if it has one.
    using Atomic =
        std::function<void(const Remote &, uint64_t address, Bytes &operand, Bytes &reply)>;

    void check_atomic(const Region &region, ucp_atomic_op_t opcode, size_t width, bool fetch,
                      const Atomic &post)
    {
        SCOPED_TRACE(testing::Message() << "opcode " << opcode << ", width " << width);
        const uint64_t old = 0xf0e1d2c3f4a59687, swapped_in = 0x1122334455667788;
        Remote remote(*ep, region.describe());
        // These differ from the old value nowhere, in the top byte of the word, and everywhere.
        for (uint64_t value : {old, old ^ (uint64_t(1) << (8 * width - 1)), ~old + 0x301}) {
            Bytes model = pattern(32, 1), operand = word(value, width);
            Bytes reply = word(swapped_in, width);
            size_t offset = 8 + width;
            memcpy(&model[offset], &old, width);
            std::copy(model.begin(), model.end(), region.memory);
            post(remote, remote.base + offset, operand, reply);
            ASSERT_OK(flush(*ep).wait());
            uint64_t result = outcome(opcode, old, value, swapped_in);
            memcpy(&model[offset], &result, width);
            EXPECT_TRUE(holds(region.memory, model));
            EXPECT_TRUE(same(word(fetch ? old : swapped_in, width), reply));
        }
    }

    void every_atomic(const Region &region)
    {
        for (ucp_atomic_op_t opcode : OPCODES) {
            for (size_t width : {4, 8}) {
                check_atomic(region, opcode, width, true,
                             [&](auto &remote, auto at, auto &operand, auto &reply) {
                                 EXPECT_OK(atomic(*ep, opcode, operand.data(), width, reply.data(),
                                                  at, remote.key)
                                               .wait());
                             });
                if (opcode == UCP_ATOMIC_OP_SWAP || opcode == UCP_ATOMIC_OP_CSWAP)
                    continue;
                check_atomic(region, opcode, width, false,
                             [&](auto &remote, auto at, auto &operand, auto &) {
                                 Op &op = atomic(*ep, opcode, operand.data(), width, nullptr, at,
                                                 remote.key);
                                 EXPECT_OK(op.status)
                                     << "OSHMEM neither waits for nor frees a request";
                                 fill_pattern(operand.data(), width, 1);
                             });
            }
        }
    }

    void exercise(const Region &region, size_t length)
    {
        put_and_get(region, length, {0, 1, 8, 700, length / 2 + 1, length});
        every_atomic(region);
    }
};
ON_TRANSPORTS(Rma);

TEST_P(Rma, HeapMemory)
{
    Bytes memory(MiB + 1);
    Region region(*receiver, memory.data(), memory.size());
    put_and_get(region, memory.size(), sizes_up_to(MiB));
    every_atomic(region);
}

TEST_P(Rma, AllocatedMemory)
{
    Region region(*receiver, nullptr, MiB + 1);
    put_and_get(region, MiB + 1, sizes_up_to(MiB));
    every_atomic(region);
}

TEST_P(Rma, StackAndStaticMemory)
{
    alignas(8) static uint8_t in_data[20 * KiB];
    alignas(8) uint8_t on_stack[sizeof(in_data)];
    for (uint8_t *memory : {in_data, on_stack})
        exercise(Region(*receiver, memory, sizeof(in_data)), sizeof(in_data));
}

TEST_P(Rma, MemoryAtAFixedAddress)
{
    // Like OSHMEM, this picks an address that is free.
    const size_t length = 256 * KiB;
    void *address = mmap(nullptr, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ASSERT_NE(MAP_FAILED, address);
    munmap(address, length);
    exercise(Region(*receiver, address, length, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED), length);
}

TEST_P(Rma, HintsChangeNothing)
{
    const size_t length = 64 * KiB;
    Region region(*receiver, nullptr, length, UCP_MEM_MAP_NONBLOCK | UCP_MEM_MAP_SYMMETRIC_RKEY);
    ucp_mem_advise_params_t advice = {UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS |
                                          UCP_MEM_ADVISE_PARAM_FIELD_LENGTH |
                                          UCP_MEM_ADVISE_PARAM_FIELD_ADVICE,
                                      region.memory, length, UCP_MADV_WILLNEED};
    EXPECT_OK(ucp_mem_advise(receiver->context, region.memh, &advice));
    exercise(region, length);
}

TEST_P(Rma, EmptyRegionHasAKey)
{
    uint8_t byte = 0;
    for (uint8_t *address : {&byte, static_cast<uint8_t *>(nullptr)}) {
        Region region(*receiver, address, 0);
        Remote remote(*ep, region.describe());
        ASSERT_OK(remote.status);
        expect_all_ok({&put(*ep, NOTHING, remote.base, remote.key),
                       &get(*ep, NOTHING, remote.base, remote.key), &flush(*ep)});
    }
}

TEST_P(Rma, OverlappingRegionsAreIndependent)
{
    Bytes memory(16 * KiB);
    auto whole = std::make_unique<Region>(*receiver, memory.data(), memory.size());
    Region part(*receiver, &memory[1001], 9000);
    put_and_get(*whole, memory.size(), {memory.size()});
    whole.reset();
    put_and_get(part, 9000, {1, 9000});
}

TEST_P(Rma, MemhPackGivesAKey)
{
    Region region(*receiver, nullptr, 8);
    ucp_memh_pack_params_t pack = {};
    ucp_memh_buffer_release_params_t release = {};
    void *packed = nullptr;
    size_t size = 0;
    ucp_rkey_h key = nullptr;
    ASSERT_OK(ucp_memh_pack(region.memh, &pack, &packed, &size));
    ASSERT_OK(ucp_ep_rkey_unpack(*ep, packed, &key));
    ucp_memh_buffer_release(packed, &release);
    Bytes out = pattern(8, 1);
    expect_all_ok({&put(*ep, out, region.at(), key), &flush(*ep)});
    EXPECT_TRUE(holds(region.memory, out));
    ucp_rkey_destroy(key);
}

TEST_P(Rma, KeysHaveATotalOrder)
{
    Region one(*receiver, nullptr, KiB), other(*receiver, nullptr, KiB);
    Remote first(*ep, one.describe()), again(*ep, one.describe()), second(*ep, other.describe());
    auto compare = [&](const Remote &left, const Remote &right) {
        ucp_rkey_compare_params_t params = {};
        int result = 0;
        EXPECT_OK(ucp_rkey_compare(sender->worker, left.key, right.key, &params, &result));
        return (result > 0) - (result < 0);
    };
    EXPECT_EQ(0, compare(first, first));
    EXPECT_EQ(-compare(second, first), compare(first, second));
    EXPECT_EQ(-compare(again, first), compare(first, again));
    // OSHMEM keeps just one of two keys that compare equal.
    if (compare(first, second) == 0) {
        Bytes out = pattern(8, 1);
        expect_all_ok({&put(*ep, out, second.base, first.key), &flush(*ep)});
        EXPECT_TRUE(holds(other.memory, out));
    }
}

TEST_P(Rma, KeyPointerSharesTheMemory)
{
    Bytes heap(8 * KiB);
    for (bool allocated : {true, false}) {
        Region region(*receiver, allocated ? nullptr : heap.data(), heap.size());
        Remote remote(*ep, region.describe());
        void *pointer = nullptr;
        if (ucp_rkey_ptr(remote.key, remote.base + 5000, &pointer) != UCS_OK) {
            EXPECT_FALSE(allocated && has(MAPS_PEER));
            continue;
        }
        fill_pattern(pointer, 100, 1);
        EXPECT_TRUE(holds(region.memory + 5000, pattern(100, 1)));
        fill_pattern(region.memory + 5000, 100, 2);
        EXPECT_TRUE(holds(pointer, pattern(100, 2)));
        EXPECT_NE(UCS_OK, ucp_rkey_ptr(remote.key, remote.base + MiB, &pointer));
        EXPECT_NE(UCS_OK, ucp_rkey_ptr(remote.key, remote.base - 1, &pointer));
    }
}

TEST_P(Rma, LocalBuffersMayBeMapped)
{
    const size_t size = 300 * KiB;
    Region target(*receiver, nullptr, size), local(*sender, nullptr, 2 * size);
    Remote remote(*ep, target.describe());
    const Extra mapped = {0, 0, local.memh};
    fill_pattern(local.memory, size, 1);
    expect_all_ok({&put(*ep, {local.memory, size}, remote.base, remote.key, mapped), &flush(*ep)});
    EXPECT_OK(get(*ep, {local.memory + size, size}, remote.base, remote.key, mapped).wait());
    EXPECT_TRUE(holds(local.memory + size, pattern(size, 1)));
    Op &sent = tag_send(*ep, {local.memory, size}, 1, mapped);
    recv_pattern(*receiver, size, 1);
    EXPECT_OK(sent.wait());
}

TEST_P(Rma, NoImmediateCompletionGivesARequest)
{
    Region region(*receiver, nullptr, 8);
    Remote remote(*ep, region.describe());
    Bytes out = pattern(8, 1), in = blank(8);
    expect_all_ok({&put(*ep, out, remote.base, remote.key, AS_REQUEST), &flush(*ep)});
    EXPECT_OK(get(*ep, in, remote.base, remote.key, AS_REQUEST).wait());
    EXPECT_TRUE(same(out, in));
}

TEST_P(Rma, FenceOrdersOperationsOfEverySize)
{
    const size_t size = 512 * KiB;
    Bytes heap(size), large = pattern(size, 1), small = pattern(8, 2);
    for (uint8_t *address : {heap.data(), static_cast<uint8_t *>(nullptr)}) {
        Region region(*receiver, address, size);
        Remote remote(*ep, region.describe());
        uint64_t last = remote.base + size - 8, swapped_in = 42, fetched = 0, read = 0;
        std::vector<Op *> ops;
        auto fenced = [&](Op &op) {
            ops.push_back(&op);
            EXPECT_OK(ucp_worker_fence(sender->worker));
        };
        fenced(put(*ep, large, remote.base, remote.key));
        fenced(put(*ep, small, last, remote.key));
        fenced(atomic(*ep, UCP_ATOMIC_OP_SWAP, &swapped_in, 8, &fetched, last, remote.key));
        fenced(get(*ep, {&read, 8}, last, remote.key));
        fenced(put(*ep, small, last, remote.key));
        ops.push_back(&flush(*ep));
        expect_all_ok(ops);
        EXPECT_TRUE(holds(&fetched, small));
        EXPECT_EQ(42U, read);
        EXPECT_TRUE(holds(region.memory, slice(large, 0, size - 8)));
        EXPECT_TRUE(holds(region.memory + size - 8, small));
    }
}

TEST_P(Rma, FenceOrdersAPutAfterAnAtomic)
{
    Bytes heap(8);
    Region region(*receiver, heap.data(), 8);
    Remote remote(*ep, region.describe());
    const uint64_t one = 1, value = 1000;
    for (int i = 0; i < 100; i++)
        atomic(*ep, UCP_ATOMIC_OP_ADD, &one, 8, nullptr, remote.base, remote.key);
    EXPECT_OK(ucp_worker_fence(sender->worker));
    expect_all_ok({&put(*ep, {&value, 8}, remote.base, remote.key), &flush(*ep)});
    EXPECT_TRUE(same(word(value, 8), heap));
}

TEST_P(Rma, WorkerFlushCoversEveryEndpoint)
{
    const size_t count = 1500, size = 1000;
    Bytes memory = blank(count * size), out = pattern(count * size, 1), in = memory;
    Region region(*receiver, memory.data(), memory.size());
    Endpoint *eps[] = {ep, &sender->connect(*receiver)};
    Remote remotes[] = {{*eps[0], region.describe()}, {*eps[1], region.describe()}};
    for (size_t i = 0; i < count; i++)
        ASSERT_GE(
            ucp_put_nbi(*eps[i % 2], &out[i * size], size, region.at(i * size), remotes[i % 2].key),
            UCS_OK);
    ASSERT_OK(flush(*sender).wait());
    EXPECT_TRUE(same(out, memory));
    for (size_t i = 0; i < count; i++)
        ASSERT_GE(
            ucp_get_nbi(*eps[i % 2], &in[i * size], size, region.at(i * size), remotes[i % 2].key),
            UCS_OK);
    ASSERT_OK(flush(*sender).wait());
    EXPECT_TRUE(same(out, in));
}

TEST_P(Rma, ManyAtomicsInFlightEachSeeOneValue)
{
    const uint64_t count = 1000, one = 1;
    uint64_t counter = 0;
    Region region(*receiver, &counter, 8);
    Endpoint &own = receiver->connect(*receiver);
    Remote remote(*ep, region.describe()), local(own, region.describe());
    std::vector<uint64_t> seen(count);
    std::vector<Op *> ops;
    for (uint64_t i = 0; i < count; i++)
        ops.push_back(&atomic(i % 3 ? *ep : own, UCP_ATOMIC_OP_ADD, &one, 8, &seen[i], region.at(),
                              i % 3 ? remote.key : local.key));
    expect_all_ok(ops);
    EXPECT_EQ(count, counter);
    std::sort(seen.begin(), seen.end());
    for (uint64_t i = 0; i < count; i++)
        ASSERT_EQ(i, seen[i]);
}

void no_callback(void *, ucs_status_t)
{
}

TEST_P(Rma, OlderPutAndGet)
{
    Bytes memory(TYPICAL_SIZES[4]);
    Region region(*receiver, memory.data(), memory.size());
    Remote remote(*ep, region.describe());
    for (size_t size : TYPICAL_SIZES) {
        Bytes out = pattern(size, size), in = blank(size);
        EXPECT_OK(finish(ucp_put_nb(*ep, out.data(), size, remote.base, remote.key, no_callback)));
        EXPECT_OK(finish(ucp_ep_flush_nb(*ep, 0, no_callback)));
        EXPECT_OK(finish(ucp_get_nb(*ep, in.data(), size, remote.base, remote.key, no_callback)));
        EXPECT_TRUE(same(out, in));

        // MPICH reuses the buffer if the call says OK.
        out = pattern(size, size + 1);
        if (ucp_put_nbi(*ep, out.data(), size, remote.base, remote.key) == UCS_OK)
            fill_pattern(out.data(), size, size + 2);
        EXPECT_OK(finish(ucp_worker_flush_nb(sender->worker, 0, no_callback)));
        EXPECT_TRUE(holds(memory.data(), pattern(size, size + 1)));
    }
}

TEST_P(Rma, OlderAtomics)
{
    Region region(*receiver, nullptr, 32);
    const ucp_atomic_op_t posts[] = {UCP_ATOMIC_OP_ADD, UCP_ATOMIC_OP_AND, UCP_ATOMIC_OP_OR,
                                     UCP_ATOMIC_OP_XOR};
    auto number = [](const Bytes &bytes) {
        uint64_t value = 0;
        memcpy(&value, bytes.data(), bytes.size());
        return value;
    };
    for (size_t width : {4, 8}) {
        for (int i = 0; i < UCP_ATOMIC_POST_OP_LAST; i++)
            check_atomic(region, posts[i], width, false,
                         [&](auto &remote, auto at, auto &operand, auto &) {
                             EXPECT_OK(ucp_atomic_post(*ep, ucp_atomic_post_op_t(i),
                                                       number(operand), width, at, remote.key));
                         });
        for (int i = 0; i < UCP_ATOMIC_FETCH_OP_LAST; i++)
            check_atomic(region, OPCODES[i], width, true,
                         [&](auto &remote, auto at, auto &operand, auto &reply) {
                             EXPECT_OK(finish(ucp_atomic_fetch_nb(
                                 *ep, ucp_atomic_fetch_op_t(i), number(operand), reply.data(),
                                 width, at, remote.key, no_callback)));
                         });
    }
}

TEST_P(Rma, BlockingCallsWithAThreadForTheTarget)
{
    restart(Options().threads(UCS_THREAD_MODE_SERIALIZED));
    Bytes memory = blank(100 * KiB), out = pattern(memory.size(), 1), in = memory;
    struct {
        uint64_t wide = 1;
        uint32_t narrow = 1;
    } words;
    Region region(*receiver, memory.data(), memory.size()), small(*receiver, &words, 12);
    Remote remote(*ep, region.describe()), at(*ep, small.describe());
    Served served(*receiver, *sender);
    EXPECT_OK(ucp_put(*ep, out.data(), out.size(), remote.base, remote.key));
    EXPECT_OK(ucp_ep_flush(*ep));
    EXPECT_OK(ucp_get(*ep, in.data(), in.size(), remote.base, remote.key));
    EXPECT_TRUE(same(out, in));

    uint64_t wide[4] = {};
    uint32_t narrow[4] = {};
    EXPECT_OK(ucp_atomic_add64(*ep, uint64_t(1) << 40, at.base, at.key));
    EXPECT_OK(ucp_atomic_add32(*ep, 10, at.base + 8, at.key));
    EXPECT_OK(ucp_worker_flush(sender->worker));
    EXPECT_OK(ucp_atomic_swap64(*ep, 5, at.base, at.key, &wide[0]));
    EXPECT_OK(ucp_atomic_cswap64(*ep, 5, 7, at.base, at.key, &wide[1]));
    EXPECT_OK(ucp_atomic_fadd64(*ep, 2, at.base, at.key, &wide[2]));
    EXPECT_OK(ucp_get(*ep, &wide[3], 8, at.base, at.key));
    EXPECT_OK(ucp_atomic_swap32(*ep, 5, at.base + 8, at.key, &narrow[0]));
    EXPECT_OK(ucp_atomic_cswap32(*ep, 5, 7, at.base + 8, at.key, &narrow[1]));
    EXPECT_OK(ucp_atomic_fadd32(*ep, 2, at.base + 8, at.key, &narrow[2]));
    EXPECT_OK(ucp_get(*ep, &narrow[3], 4, at.base + 8, at.key));
    EXPECT_TRUE(wide[0] == (uint64_t(1) << 40) + 1 && wide[1] == 5 && wide[2] == 7 && wide[3] == 9);
    EXPECT_TRUE(narrow[0] == 11 && narrow[1] == 5 && narrow[2] == 7 && narrow[3] == 9);
}

// Each refused access gets an endpoint of its own, since it is allowed to take that down.
class RefusedAccess : public PairTest
{
protected:
    enum Access {
        PUT,
        GET,
        ADD,
        FETCH_ADD
    };
    static constexpr size_t LENGTH = 128 * KiB, MARGIN = 4 * KiB;

    // The error may come from unpacking the key, the call, its request or the next flush.
    void expect_refused(
        const Bytes &description, Access access, int64_t offset, size_t size,
        const std::function<void()> &after_unpack = [] {})
    {
        SCOPED_TRACE(testing::Message() << "access " << access << ": " << size << " at " << offset);
        Endpoint &link = sender->connect(*receiver, HANDLED);
        Bytes local = pattern(size, 7), reply = blank(size);
        std::string log = stderr_of([&] {
            Remote remote(link, description);
            after_unpack();
            if (remote.status != UCS_OK)
                return;
            uint64_t at = remote.base + offset;
            Op &op = access == PUT ? put(link, local, at, remote.key)
                     : access == GET
                         ? get(link, reply, at, remote.key)
                         : atomic(link, UCP_ATOMIC_OP_ADD, local.data(), size,
                                  access == ADD ? nullptr : reply.data(), at, remote.key);
            EXPECT_TRUE(op.wait() != UCS_OK || flush(link).wait() != UCS_OK);
        });
        EXPECT_TRUE(one_line(log));
        link.close(UCP_EP_CLOSE_FLAG_FORCE).wait();
        EXPECT_TRUE(same(blank(size), reply));
    }

    // Runs the test on part of a heap buffer and on allocated memory; neither may change.
    void on_both_kinds(unsigned rights, const std::function<void(const Region &)> &test)
    {
        for (uint8_t *address : {&heap[MARGIN], static_cast<uint8_t *>(nullptr)}) {
            SCOPED_TRACE(address == nullptr ? "allocated" : "heap");
            Region region(*receiver, address, LENGTH, 0, rights);
            memset(region.memory, heap[0], LENGTH);
            test(region);
            settle();
            EXPECT_TRUE(holds(region.memory, slice(untouched, 0, LENGTH)));
        }
    }

    void TearDown() override
    {
        EXPECT_TRUE(same(untouched, heap));
        PairTest::TearDown();
    }

    const Bytes untouched = Bytes(LENGTH + 2 * MARGIN, 0x11);
    Bytes heap = untouched;
};
ON_TRANSPORTS(RefusedAccess);

TEST_P(RefusedAccess, OutsideTheRange)
{
    on_both_kinds(0, [&](const Region &region) {
        Bytes key = region.describe();
        for (Access access : {PUT, GET, ADD, FETCH_ADD})
            for (int64_t offset : {int64_t(-8), int64_t(LENGTH), -int64_t(region.at()) - 8})
                expect_refused(key, access, offset, 8);
        for (Access access : {PUT, GET}) {
            expect_refused(key, access, LENGTH - 4, 5);
            expect_refused(key, access, 0, LENGTH + 1);
            expect_refused(key, access, -1, LENGTH);
        }
    });
}

TEST_P(RefusedAccess, WritingWithoutTheRight)
{
    on_both_kinds(UCP_MEM_MAP_PROT_REMOTE_READ, [&](const Region &region) {
        for (Access access : {PUT, ADD, FETCH_ADD})
            expect_refused(region.describe(), access, 0, 8);
        expect_refused(region.describe(), PUT, 0, LENGTH);
        Remote remote(*ep, region.describe());
        Bytes in = blank(LENGTH);
        EXPECT_OK(get(*ep, in, remote.base, remote.key).wait());
        EXPECT_TRUE(holds(region.memory, in));
    });
}

TEST_P(RefusedAccess, ReadingWithoutTheRight)
{
    on_both_kinds(UCP_MEM_MAP_PROT_REMOTE_WRITE, [&](const Region &region) {
        expect_refused(region.describe(), GET, 0, 8);
        expect_refused(region.describe(), GET, 0, LENGTH);
    });
}

TEST_P(RefusedAccess, MisshapenAtomics)
{
    on_both_kinds(0, [&](const Region &region) {
        for (Access access : {ADD, FETCH_ADD}) {
            expect_refused(region.describe(), access, 4, 8);
            expect_refused(region.describe(), access, 0, 2);
        }
    });
}

TEST_P(RefusedAccess, StaleKey)
{
    for (Access access : {PUT, GET, FETCH_ADD}) {
        for (uint8_t *address : {&heap[MARGIN], static_cast<uint8_t *>(nullptr)}) {
            Bytes key = Region(*receiver, address, LENGTH).describe();
            Region successor(*receiver, address, LENGTH);
            expect_refused(key, access, 0, 8);
        }
        auto region = std::make_unique<Region>(*receiver, &heap[MARGIN], LENGTH);
        expect_refused(region->describe(), access, 0, 8, [&] { region.reset(); });
    }
}

TEST_P(RefusedAccess, KeyOfAnotherPeer)
{
    Node stranger;
    Region own(*receiver, &heap[MARGIN], LENGTH), foreign(stranger, &heap[MARGIN], LENGTH);
    for (Access access : {PUT, GET, FETCH_ADD})
        expect_refused(foreign.describe(), access, 0, 8);
}

TEST_P(RefusedAccess, MalformedKey)
{
    for (uint8_t filler : {0x00, 0x41, 0xff}) {
        std::string log =
            stderr_of([&] { EXPECT_LT(Remote(*ep, Bytes(KiB, filler)).status, UCS_OK); });
        EXPECT_TRUE(one_line(log, "key"));
    }
}

TEST_P(RefusedAccess, GpuMemory)
{
    Region region(*receiver, &heap[MARGIN], LENGTH);
    Remote remote(*ep, region.describe());
    Bytes local = pattern(8, 1);
    ucp_mem_map_params_t params = {};
    params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                        UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
    params.address = local.data();
    params.length = local.size();
    stderr_of([&] {
        for (ucs_memory_type_t type : {UCS_MEMORY_TYPE_CUDA, UCS_MEMORY_TYPE_ROCM}) {
            const Extra gpu = {0, 0, nullptr, type};
            ucp_mem_h memh = nullptr;
            params.memory_type = type;
            EXPECT_EQ(UCS_ERR_UNSUPPORTED, ucp_mem_map(sender->context, &params, &memh));
            for (Op *op :
                 {&tag_send(*ep, local, 1, gpu), &tag_recv(*receiver, local, 1, EXACT, gpu),
                  &put(*ep, local, remote.base, remote.key, gpu),
                  &get(*ep, local, remote.base, remote.key, gpu)})
                EXPECT_EQ(UCS_ERR_UNSUPPORTED, op->status);
        }
    });
    // UNKNOWN was 5 in older headers.
    for (ucs_memory_type_t type : {ucs_memory_type_t(5), UCS_MEMORY_TYPE_UNKNOWN}) {
        ucp_mem_h memh = nullptr;
        params.memory_type = type;
        ASSERT_OK(ucp_mem_map(sender->context, &params, &memh));
        EXPECT_OK(ucp_mem_unmap(sender->context, memh));
        Op &sent = tag_send(*ep, local, 1, {0, 0, nullptr, type});
        recv_pattern(*receiver, 8, 1);
        EXPECT_OK(sent.wait());
    }
}

} // namespace
