/*
 * Two engines talk, and the input is the network between them: it loses, repeats, damages and
 * invents packets, moves the time, and makes the hosts send, pause and close.
 */
#include "../gtest/dgram/node.h"
#include "fuzz.h"

#include <string.h>

enum {
    MTU = 512,
    QUEUE = 64,
    LINKS = 8,
    LARGEST = 64 << 10
};

struct packet {
    uint64_t words[MTU / 8];
    size_t length;
    uint32_t to;
};

static struct node *nodes[2];
static struct uct_link *links[LINKS];
static struct packet queue[QUEUE];
static size_t head, tail;
static uint64_t now;
static char memory[LARGEST];
static const uint8_t *input, *input_end;

static unsigned next_byte(void)
{
    return input < input_end ? *input++ : 0;
}

static void emit(void *context, uint32_t to, const void *packet, size_t length)
{
    (void)context;
    fuzz_check(length <= MTU, "a packet within the MTU");
    if (tail - head == QUEUE)
        return;
    queue[tail % QUEUE] = (struct packet){.length = length, .to = to};
    memcpy(queue[tail++ % QUEUE].words, packet, length);
}

static void *accept_link(void *context, struct uct_link *link, uint64_t hello)
{
    (void)context;
    for (int i = 1; i < LINKS && hello == 0; i++)
        if (!links[i])
            return links[i] = link;
    return NULL;
}

static void deliver(void *owner, unsigned type, uint64_t word, const void *data, size_t length)
{
    fuzz_check(type < 32 && length <= LARGEST && (uintptr_t)data % 8 == 0, "a proper message");
    memmove(memory, data, length);
    if (word == 1 && owner)
        link_send(owner, type, 0, memory, length);
}

static void *place(void *owner, size_t length)
{
    (void)owner;
    return length <= LARGEST ? memory + (LARGEST - length) / 8 * 8 : NULL;
}

static void complete(void *owner, int status)
{
    (void)owner, (void)status;
}

static void failed(void *owner, int status, const char *reason)
{
    (void)owner;
    fuzz_check(status < 0 && *reason, "an error and its reason");
}

/* From the heap, so that a sanitizer sees a read past its end. */
static void arrive(const struct packet *packet, bool bounced)
{
    void *copy = memcpy(malloc(packet->length), packet->words, packet->length);

    if (bounced)
        node_bounce(nodes[!packet->to], copy, packet->length, now);
    else
        node_input(nodes[packet->to], !packet->to, copy, packet->length, now);
    free(copy);
}

static void act_on_packet(unsigned action)
{
    struct packet packet = queue[head % QUEUE];
    uint8_t *bytes = (uint8_t *)packet.words;

    if (head == tail)
        return;
    if (action == 0)
        queue[tail++ % QUEUE] = packet;
    if (action == 1)
        packet.length = next_byte() * 2;
    for (unsigned count = action == 1 || action == 2 ? next_byte() % 32 : 0; count > 0; count--) {
        const unsigned at = next_byte();

        bytes[at] ^= next_byte();
    }
    head++;
    if (action != 3)
        arrive(&packet, action == 4);
}

static void act(unsigned action)
{
    const unsigned argument = action >= 8 ? next_byte() : 0;
    struct uct_link **link = &links[argument % 2];

    if (action < 8) {
        act_on_packet(action);
    } else if (action == 8) {
        now += UINT64_C(1) << argument % 32;
    } else if (action == 9) {
        node_pause(nodes[argument % 2], argument & 2);
    } else if (action == 10 && *link) {
        link_close(*link, now);
        *link = NULL;
    } else if (action == 11 && *link) {
        link_flush(*link);
    } else if (action == 12 && *link) {
        link_lend(*link, 0, 0, memory, (size_t)argument * 37);
    } else if (*link) {
        link_send(*link, action, action == 13, memory, action == 14 ? argument * 37 : argument);
    }
    node_run(nodes[0], now);
    node_run(nodes[1], now);
}

/* Any bytes are a valid script. These mostly pass packets on, so that streams get somewhere. */
size_t fuzz_seed(unsigned index, uint8_t seed[FUZZ_SEED_MAX])
{
    unsigned short state[3] = {index};
    const size_t size = index < 3 ? 600 : 0;

    for (size_t i = 0; i < size; i++)
        seed[i] = nrand48(state) % 3 ? 7 : (uint8_t)nrand48(state);
    return size;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct node_calls calls = {emit,     accept_link, deliver, place,
                                            complete, failed,      NULL};

    input = data;
    input_end = data + size;
    head = tail = 0;
    now = 1;
    for (uint32_t i = 0; i < 2; i++)
        nodes[i] = node_open(&calls, NULL, i, MTU, QUEUE * MTU);
    links[0] = node_dial(nodes[0], (const uint32_t[]){1, 1}, 2, 1, 0, NULL, now);
    for (unsigned steps = next_byte() % 4 ? 4 : 0; steps > 0; steps--)
        act(7);
    while (input < input_end)
        act(next_byte() % 16);
    for (int i = 0; i < LINKS; i++) {
        if (links[i])
            link_close(links[i], now);
        links[i] = NULL;
    }
    for (int i = 0; i < 2; i++) {
        fuzz_check(node_count(nodes[i]).stored == 0, "nothing stored without a link");
        node_close(nodes[i]);
    }
    return 0;
}
