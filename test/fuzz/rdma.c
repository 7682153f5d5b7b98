/*
 * All that an RDMA peer can say: greetings, credits, messages, and the receipts of a failover. A
 * worker hears it through rc_verbs on a make-believe adapter, whose QPs and port fail at any step.
 * At the end every request must end, and the adapter must hold nothing.
 */
#include "application.h"
#include "verbs.h"

#include "uct/ib/greeter.h"

#include <sys/eventfd.h>

enum action {
    GREET = CALLS, /* with a word of 0 it concerns the link, and otherwise a new one */
    SEND_RAW,      /* the word is the immediate data, relative to the link's */
    COMPLETE,      /* the word's bytes are a count and a status */
    NOTICE,        /* the word is an event of the link's QP, or of the port */
    WAIT,          /* time passes */
    CONNECT,       /* the payload is the peer's address */
    ACTIONS
};

enum {
    LINKS = 8, /* by their ids */
    FIRST_PSN = IB_PSN_MASK - 2
};

static const struct ib_address port = {.gid.raw = {0xfe, 0x80}, .lid = 1, .mtu = IBV_MTU_256};
static struct ib_iface *iface;

static struct ib_link *link_number(uint64_t id)
{
    return iface->links ? iface->links[id % LINKS & iface->link_mask] : NULL;
}

static void claim_first(void)
{
    if (link_number(0) && link_number(0)->owned)
        claim(link_number(0)->base.owner);
}

/* What no mutation could guess is given as a difference. */
static void greet(const struct ib_link *link, struct step step, const uint8_t *data)
{
    struct {
        uint8_t routing[IB_GRH_SIZE];
        struct ib_greeting greeting;
        uint8_t excess[8];
    } packet = {0};
    const size_t length = MIN(step.length, sizeof(packet) - IB_GRH_SIZE);
    struct ucp_hello *hello = (struct ucp_hello *)packet.greeting.hello;

    memcpy((char *)&packet + IB_GRH_SIZE, data, length);
    packet.greeting.token = link && !step.word ? link->token : step.word;
    packet.greeting.to_uid ^= worker->host.uid;
    hello->secret ^= worker->secret;
    fake_receive(iface->self.qp_num, 0, &packet, IB_GRH_SIZE + length);
    ib_converse(iface);
    claim_first();
}

/* A receipt names its link by number, and counts PSNs from the link's first. */
static void prepare_receipts(struct uct_receipt *receipts, size_t count)
{
    for (struct uct_receipt *receipt = receipts; receipt < receipts + count; receipt++) {
        const struct ib_link *link = link_number(receipt->link);

        if (link) {
            receipt->link = link->token;
            receipt->position += link->ours.psn;
        }
    }
}

static void deliver(const struct ib_link *link, struct step step, const uint8_t *data)
{
    static uint64_t message[1 + IB_BUFFER_SIZE / IB_WORD];
    const uint32_t immediate = link->ours.id << IB_ID_SHIFT, qp_num = link->sq->qp->qp_num;

    if (step.action == SEND_RAW)
        return fake_receive(qp_num, immediate ^ (uint32_t)step.word, data, step.length);
    memcpy(message + 1, data, step.length);
    prepare_message(&step, message + 1);
    if (step.action == UCP_MSG_RESUME)
        prepare_receipts((struct uct_receipt *)(message + 1),
                         step.length / sizeof(struct uct_receipt));
    *message = step.word;
    fake_receive(qp_num, immediate | step.action, message, IB_WORD + step.length);
}

static void connect_to(const uint8_t *data, size_t size)
{
    uint8_t address[UCP_ADDRESS_MAX];
    const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                    .address = (const ucp_address_t *)address};

    fuzz_take(address, sizeof(address), &data, &size);
    fuzz_seal_address((struct ucp_address *)address, sizeof(address));
    if (!handle && !worker->background)
        ucp_ep_create(worker, &params, &handle);
}

static void expire(struct ucs_timer *timer)
{
    timer->deadline = 0;
    timer->expired(timer);
}

static void take_step(struct step step, const uint8_t *payload)
{
    const struct ib_link *link = link_number(step.link);

    worker->polling = true;
    if (step.action == GREET) {
        greet(link, step, payload);
    } else if (step.action == WAIT) {
        iface->next_tick = 0;
        expire(&iface->timer);
        expire(&worker->timer);
    } else if (step.action == NOTICE) {
        iface->events.noticed(&iface->events, (struct ib_notice){(uint8_t)step.word,
                                                                 link ? link->sq->qp->qp_num : 0});
    } else if (step.action == CONNECT) {
        connect_to(payload, step.length);
    } else if (link && step.action == COMPLETE) {
        fake_complete(link->sq->qp, (uint8_t)step.word, (uint8_t)(step.word >> 8));
    } else if (link) {
        deliver(link, step, payload);
    }
    worker->polling = false;
}

/* Otherwise the worker would wait for them at its end. */
static void break_links(void)
{
    iface->events.noticed(&iface->events, (struct ib_notice){IBV_EVENT_PORT_ERR, 0});
}

static struct ib_device *fake_device(void)
{
    static struct ib_adapter adapter = {.context = &fake_context,
                                        .attr = {.max_qp_rd_atom = 16,
                                                 .max_qp_init_rd_atom = 16,
                                                 .max_srq_wr = 256,
                                                 .atomic_cap = IBV_ATOMIC_HCA},
                                        .lock = PTHREAD_MUTEX_INITIALIZER,
                                        .listeners = {&adapter.listeners, &adapter.listeners}};
    static struct ib_device device = {.base = {.name = "fuzz:1", .domain = &adapter.domain.base},
                                      .adapter = &adapter,
                                      .max_transfer = REGION};

    if (!device.base.transport) {
        device.base.transport = ib_rc_verbs_offer.transport;
        device.address = port;
        fake_context.async_fd = eventfd(0, 0);
    }
    ib_domain_init(&adapter.domain, &adapter, 0);
    return &device;
}

/* Gives the endpoint's counters. */
static struct ucp_ep_record run(const uint8_t *data, size_t size)
{
    struct ib_device *device = fake_device();

    start_application();
    worker->context->config.atomic_mode = UCS_ATOMIC_DEVICE;
    fuzz_check(device->base.transport->open(&device->base, &worker->host,
                                            &worker->ifaces[worker->iface_count++]) == UCS_OK,
               "an iface");
    iface = ib_iface_of(worker->ifaces[worker->iface_count - 1]);
    iface->next_psn = FIRST_PSN;
    take_steps(data, size, ACTIONS, IB_BUFFER_SIZE, take_step);

    const struct ucp_ep_record counters =
        handle && handle->record ? *handle->record : (struct ucp_ep_record){0};

    break_links();
    end_application();
    ib_domain_cleanup(&device->adapter->domain);
    fuzz_check(fake_objects == 0, "the adapter to hold nothing");
    return counters;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    run(data, size);
    return 0;
}

/* The port, then a QP number and a place. */
static uint8_t pack_iface(uint8_t *address)
{
    return (uint8_t)(ib_address_pack(&port, address) + 3 + UCS_PLACE_SIZE);
}

static void add_greeting(enum ib_greeting_kind kind, unsigned link, enum ucp_link_role role,
                         uint64_t peer)
{
    struct ib_greeting greeting = {.version = IB_GREETING_VERSION,
                                   .kind = kind,
                                   .transport = UCT_RC_VERBS,
                                   .status = kind == IB_GOODBYE ? UCS_ERR_ENDPOINT_TIMEOUT : UCS_OK,
                                   .from_uid = peer,
                                   .terms = {.qp_num = 1, .credits = 8, .reads = 16}};
    const struct ucp_hello hello = {UCP_HELLO_MAGIC, UCP_WIRE_VERSION, role, 0, 0, peer, 0};

    greeting.address_length = pack_iface(greeting.address);
    memcpy(greeting.hello, &hello, sizeof(hello));
    add(GREET, link, kind == IB_REQUEST ? 1 + link : 0, &greeting, sizeof(greeting));
}

static void add_address(unsigned action, uint64_t peer)
{
    struct __attribute__((packed)) {
        struct ucp_address head;
        struct ucp_address_entry entry;
        uint8_t iface[IB_IFACE_ADDRESS_MAX];
    } address = {{UCP_ADDRESS_MAGIC, UCP_WIRE_VERSION, .uid = peer}, {UCT_RC_VERBS, 0}, {0}};

    address.entry.length = pack_iface(address.iface);
    address.head.length = sizeof(address.head) + sizeof(address.entry) + address.entry.length;
    add(action, 0, 0, &address, address.head.length);
}

/* Work of every kind, on link 0, which then breaks. */
static void add_lost_work(void)
{
    static const struct step calls[] = {
        {SEND, .word = 8},  {SEND, .word = 600},  {PUT, .word = 8},  {PUT, .word = 600},
        {GET, .word = 600}, {ADD_ONE, .word = 0}, {FLUSH, .word = 0}};

    for (size_t i = 0; i < ucs_count_of(calls); i++)
        add(calls[i].action, 0, calls[i].word, NULL, 0);
    add(SEND_RAW, 0, IB_CREDIT_FLAG, &(uint64_t){20}, sizeof(uint64_t));
    add(UCP_MSG_TAG, 0, 1, "8 bytes", 8);
    add(COMPLETE, 0, IBV_WC_RETRY_EXC_ERR << 8 | 1, NULL, 0);
    add(NOTICE, 0, IBV_EVENT_QP_LAST_WQE_REACHED, NULL, 0);
    add_greeting(IB_GOODBYE, 0, 0, 0);
}

static void add_resume(uint32_t psns, uint32_t messages)
{
    add(UCP_MSG_RESUME, 1, 1, &(struct uct_receipt){0, psns, messages}, sizeof(struct uct_receipt));
    add(COMPLETE, 1, 100, NULL, 0);
    add(WAIT, 0, 0, NULL, 0);
}

static void add_following(uint32_t psns)
{
    add_greeting(IB_REQUEST, 0, UCP_LINK_MESSAGES, PEER);
    add_greeting(IB_READY, 0, 0, PEER);
    add_address(UCP_MSG_INTRO, PEER);
    add_lost_work();
    add_greeting(IB_REQUEST, 1, UCP_LINK_RESCUE, PEER);
    add_resume(psns, 1);
}

static void add_leading(uint32_t psns)
{
    add_address(CONNECT, 3 * PEER);
    add(READ_STREAM, 0, 8, NULL, 0);
    add_greeting(IB_REPLY, 0, 0, 3 * PEER);
    add_lost_work();
    add_greeting(IB_REPLY, 1, 0, 3 * PEER);
    add_resume(psns, 2);
}

size_t fuzz_seed(unsigned index, uint8_t seed[FUZZ_SEED_MAX])
{
    const bool lies = index >= 2;

    if (index == 4)
        return 0;
    end = seed;
    (index % 2 ? add_leading : add_following)(lies ? 1000 : 2);

    const struct ucp_ep_record counters = run(seed, (size_t)(end - seed));

    if (lies)
        fuzz_check(!counters.failovers && !counters.replayed &&
                       strstr(counters.last_error, "cannot be true"),
                   "a lie to be refused");
    else
        fuzz_check(counters.failovers == 1 && counters.replayed, "a seed that fails over");
    return (size_t)(end - seed);
}
