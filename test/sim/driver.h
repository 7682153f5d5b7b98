// A small mlx5 driver for the adapter's tests. It writes WQEs by hand, so that it can get them
// wrong.
#pragma once

#include "common/test.h"
#include "sim/control.h"

#include <infiniband/mlx5dv.h>
#include <sys/mman.h>

constexpr unsigned ALL_RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                                IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
constexpr uint32_t PSN_MASK = 0xffffff, QKEY = 0x1234;
constexpr uint64_t DC_KEY = 0x5678;

template <typename T> T *made(T *object)
{
    require(object != nullptr, std::string("creation failed: ") + strerror(errno));
    return object;
}

inline uint8_t *map_pages(size_t size, void *at = nullptr, int flags = 0)
{
    return (uint8_t *)mmap(at, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags,
                           -1, 0);
}

// An open adapter with a PD, a thread domain and registered memory. It destroys what it owns.
class Adapter
{
public:
    static constexpr size_t SIZE = 5 * MiB;

    explicit Adapter(int index = 0)
    {
        ibv_device **list = made(ibv_get_device_list(nullptr));

        for (int i = 0; list[i]; i++)
            if (list[i]->name == "mlx5_" + std::to_string(index))
                context = ibv_open_device(list[i]);
        ibv_free_device_list(list);
        own(context, ibv_close_device);
        ibv_query_port(context, 1, &port);
        pd = own(ibv_alloc_pd(context), ibv_dealloc_pd);
        domain = new_domain();
        memory = map_pages(SIZE);
        mr = enroll(memory, SIZE);
    }

    Adapter(const Adapter &) = delete;

    ~Adapter()
    {
        for (; !undo.empty(); undo.pop_back())
            EXPECT_EQ(0, undo.back()());
        munmap(memory, SIZE);
    }

    template <typename T> T *own(T *object, int (*destroy)(T *))
    {
        made(object);
        undo.emplace_back([=] { return destroy(object); });
        return object;
    }

    ibv_pd *new_domain()
    {
        ibv_td_init_attr none = {};
        ibv_parent_domain_init_attr attr = {};

        attr.pd = pd;
        attr.td = own(ibv_alloc_td(context, &none), ibv_dealloc_td);
        return own(ibv_alloc_parent_domain(context, &attr), ibv_dealloc_pd);
    }

    ibv_mr *enroll(void *address, size_t size, unsigned rights = ALL_RIGHTS, ibv_pd *in = nullptr)
    {
        return own((ibv_reg_mr)(in ? in : pd, address, size, (int)rights), ibv_dereg_mr);
    }

    ibv_cq *new_cq(int size = 256, ibv_comp_channel *channel = nullptr)
    {
        return own(ibv_create_cq(context, size, nullptr, channel, 0), ibv_destroy_cq);
    }

    ibv_srq *new_srq(uint32_t size = 15)
    {
        ibv_srq_init_attr attr = {nullptr, {size, 1, 0}};

        return own(ibv_create_srq(pd, &attr), ibv_destroy_srq);
    }

    ibv_ah_attr address() const
    {
        ibv_ah_attr path = {};

        path.port_num = 1;
        path.dlid = port.lid;
        path.is_global = port.link_layer == IBV_LINK_LAYER_ETHERNET;
        path.grh.sgid_index = port.gid_tbl_len - 1;
        path.grh.hop_limit = 1;
        ibv_query_gid(context, 1, path.grh.sgid_index, &path.grh.dgid);
        return path;
    }

    // The types of the asynchronous events so far.
    std::vector<int> events() const;

    ibv_context *context = nullptr;
    ibv_port_attr port = {};
    ibv_pd *pd, *domain;
    uint8_t *memory;
    ibv_mr *mr;

private:
    std::vector<std::function<int()>> undo;
};

// A WQE under construction.
struct Wqe {
    explicit Wqe(uint8_t code, uint8_t ctrl_flags = MLX5_WQE_CTRL_CQ_UPDATE)
        : opcode(code), flags(ctrl_flags)
    {
    }

    template <typename T> Wqe &add(const T &segment)
    {
        body.insert(body.end(), (const uint8_t *)&segment, (const uint8_t *)(&segment + 1));
        return *this;
    }

    Wqe &remote(const void *address, uint32_t key)
    {
        return add(mlx5_wqe_raddr_seg{htobe64((uintptr_t)address), htobe32(key), 0});
    }

    Wqe &data(const void *address, uint32_t size, uint32_t key)
    {
        return add(mlx5_wqe_data_seg{htobe32(size), htobe32(key), htobe64((uintptr_t)address)});
    }

    Wqe &operands(uint64_t swap_add, uint64_t compare = 0)
    {
        return add(mlx5_wqe_atomic_seg{htobe64(swap_add), htobe64(compare)});
    }

    Wqe &text(const Bytes &bytes)
    {
        add(htobe32(bytes.size() | MLX5_INLINE_SEG));
        body.insert(body.end(), bytes.begin(), bytes.end());
        body.resize((body.size() + 15) / 16 * 16);
        return *this;
    }

    uint8_t opcode, flags, modifier = 0;
    uint32_t immediate = 0;
    Bytes body;
};

enum Kind {
    RC,
    UD,
    DCI,
    DCT
};

struct QpOptions {
    Kind kind = RC;
    ibv_mtu mtu = IBV_MTU_1024;
    uint32_t psn = 0;
    uint8_t rnr_retry = 7;
    uint8_t timeout = 0; // never, so that the tests decide
    unsigned rights = ALL_RIGHTS;
    bool mmo = false;
    ibv_cq *cq = nullptr;
    ibv_srq *srq = nullptr;
    ibv_pd *domain = nullptr;
};

class Qp
{
public:
    explicit Qp(Adapter &owner, const QpOptions &wanted = {});

    int modify(ibv_qp_state state, int mask, ibv_qp_attr attr = {}) const;
    // From RESET to RTS, or to RTR for a DCT. Only RC uses the peer.
    void start(const ibv_ah_attr &path, uint32_t peer);
    ibv_qp_attr query() const;

    // Posting, step by step. write() returns the bytes that it put in the ring.
    Bytes write(const Wqe &wqe);
    void record() const;
    void ring(const Bytes &wqe, bool blueflame = false);
    void post(const Wqe &wqe);
    void receive(void *buffer, uint32_t size, uint32_t key) const;

    // What has completed once the adapter has done all that it can do now.
    std::vector<mlx5_cqe64> cqes();
    // The same as syndromes, 0 for success.
    std::vector<int> results();

    Adapter &adapter;
    QpOptions options;
    ibv_qp *qp;
    mlx5dv_qp dv = {};
    mlx5dv_cq cq = {};
    uint16_t produced = 0;
    uint32_t consumed = 0;
    unsigned half = 0;
};

void connect(Qp &one, Qp &other);
// The address vector of a UD QP or a DCT.
mlx5_wqe_av vector_to(Qp &from, const Qp &to);
