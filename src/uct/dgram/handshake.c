/*
 * DIAL, OFFER, CONFIRM. Only the dialler repeats itself. The host hears of a link when its token
 * has come back, so a delayed or replayed dial never becomes one.
 */
#include "uct/dgram/internal.h"

#include <errno.h>
#include <stdlib.h>

#define FIRST_RETRY (2 * UCS_MILLISECOND)
/* A dialler that hears this starts again, so it is a status that no host refuses with. */
#define UNKNOWN_LINK UCS_ERR_NO_PROGRESS

enum {
    ATTEMPTS_PER_CANDIDATE = 4, /* before the next path is tried as well */
    MAX_OFFERS = 1 << 16,       /* unconfirmed at one time; further diallers have to repeat */
};

struct uct_dgram_dialling {
    uint8_t hello[UCT_HELLO_SIZE];
    unsigned count;
    struct {
        struct uct_dgram_path path;
        size_t mtu; /* 0 once the path is ruled out */
    } candidates[UCT_DGRAM_CANDIDATES];
};

static struct uct_dgram_control greet(const struct uct_dgram_link *link, enum uct_dgram_kind kind,
                                      uint32_t candidate, size_t mtu)
{
    const struct uct_dgram_setup *setup = &uct_dgram_of(link)->setup;

    return (struct uct_dgram_control){.header = {.token = link->peer_token, .kind = kind},
                                      .sender = link->token,
                                      .greeting = {.magic = UCT_DGRAM_MAGIC,
                                                   .identity = setup->identity,
                                                   .uid = uct_dgram_of(link)->base.host->uid,
                                                   .wanted = link->peer.instance,
                                                   .candidate = candidate,
                                                   .mtu = (uint32_t)mtu,
                                                   .capacity = setup->capacity}};
}

static void meet(struct uct_dgram_link *link, const struct uct_dgram_control *packet)
{
    link->peer_token = packet->sender;
    link->peer = packet->greeting.identity;
    link->peer_mtu = packet->greeting.mtu;
    link->peer_uid = packet->greeting.uid;
    link->recovery.capacity = packet->greeting.capacity;
}

static void refuse(struct uct_dgram *engine, const struct uct_dgram_control *packet,
                   const struct uct_dgram_path *source, struct uct_dgram_verdict verdict)
{
    struct uct_dgram_control answer = {
        .header = {.token = packet->sender, .kind = UCT_DGRAM_REFUSE},
        .sender = packet->header.token,
        .verdict = verdict};
    struct uct_dgram_path path = *source;

    uct_dgram_send_control(engine, &path, &answer, sizeof(verdict));
}

void uct_dgram_disown(struct uct_dgram *engine, const struct uct_dgram_control *packet,
                      const struct uct_dgram_path *source)
{
    engine->counters->foreign++;
    if (packet->header.kind == UCT_DGRAM_ACK || packet->header.kind == UCT_DGRAM_CONFIRM)
        refuse(engine, packet, source, (struct uct_dgram_verdict){UNKNOWN_LINK, 0});
}

/* The dialler */

void uct_dgram_redial(struct uct_dgram_link *link)
{
    struct uct_dgram *engine = uct_dgram_of(link);
    struct uct_dgram_dialling *dialling = link->dialling;
    unsigned tries = 1 + link->attempts / ATTEMPTS_PER_CANDIDATE;

    if (link->state == UCT_DGRAM_CONFIRMING) {
        struct uct_dgram_control confirm = {
            .header = {.token = link->peer_token, .kind = UCT_DGRAM_CONFIRM},
            .sender = link->token};

        memcpy(confirm.hello, dialling->hello, UCT_HELLO_SIZE);
        uct_dgram_send_control(engine, &link->path, &confirm, UCT_HELLO_SIZE);
        tries = 0;
    }
    for (unsigned i = 0; i < dialling->count && tries > 0; i++) {
        struct uct_dgram_control dial = greet(link, UCT_DGRAM_DIAL, i, dialling->candidates[i].mtu);

        if (!dial.greeting.mtu)
            continue;
        uct_dgram_send_control(engine, &dialling->candidates[i].path, &dial, sizeof(dial.greeting));
        tries--;
    }
    uct_dgram_schedule(link, &link->retry_at, FIRST_RETRY << MIN(link->attempts, 7));
    link->attempts++;
}

static void enter(struct uct_dgram_link *link, enum uct_dgram_state state)
{
    link->state = state;
    link->base.committed = state == UCT_DGRAM_CONFIRMING;
    link->attempts = 0;
    uct_dgram_redial(link);
}

ucs_status_t uct_dgram_connect(struct uct_dgram *engine, const struct uct_dial *dial,
                               const struct uct_dgram_identity *peer,
                               const struct uct_dgram_path *paths, unsigned count, uint64_t now,
                               struct uct_link **result, char reason[UCT_REASON_MAX])
{
    struct uct_dgram_dialling dialling = {0};
    char name[UCT_DGRAM_PATH_TEXT];

    engine->now = now;
    snprintf(reason, UCT_REASON_MAX, "its address is malformed");
    for (unsigned i = 0; i < count; i++) {
        __auto_type candidate = &dialling.candidates[dialling.count];

        candidate->path = paths[i];
        engine->setup.driver->name(&paths[i], name);
        candidate->mtu = engine->setup.driver->mtu(engine, &candidate->path);
        if (candidate->mtu)
            dialling.count++;
        else
            snprintf(reason, UCT_REASON_MAX, "there is no way to %s: %s", name, strerror(errno));
    }
    if (dialling.count == 0)
        return UCS_ERR_UNREACHABLE;
    memcpy(dialling.hello, dial->hello, UCT_HELLO_SIZE);

    struct uct_dgram_dialling *kept = malloc(sizeof(*kept));
    struct uct_dgram_link *link = kept ? uct_dgram_new_link(engine, dial) : NULL;

    if (!link) {
        free(kept);
        snprintf(reason, UCT_REASON_MAX, "memory is short");
        return UCS_ERR_NO_MEMORY;
    }
    *kept = dialling;
    link->dialling = kept;
    link->peer = *peer;
    link->peer_uid = dial->uid;
    link->path = kept->candidates[0].path;
    enter(link, UCT_DGRAM_DIALLING);
    *result = &link->base;
    return UCS_OK;
}

void uct_dgram_rule_out(struct uct_dgram_link *link, uint32_t candidate, const char *cause)
{
    struct uct_dgram_dialling *dialling = link->dialling;

    if (link->state != UCT_DGRAM_DIALLING || candidate >= dialling->count ||
        !dialling->candidates[candidate].mtu)
        return;
    dialling->candidates[candidate].mtu = 0;
    for (unsigned i = 0; i < dialling->count; i++)
        if (dialling->candidates[i].mtu)
            return enter(link, UCT_DGRAM_DIALLING);
    uct_dgram_end(link, UCS_ERR_UNREACHABLE, cause, 0);
}

static void offered(struct uct_dgram_link *link, const struct uct_dgram_control *offer)
{
    if (link->state != UCT_DGRAM_DIALLING || offer->greeting.candidate >= link->dialling->count) {
        uct_dgram_of(link)->counters->replayed++;
        return;
    }
    link->path = link->dialling->candidates[offer->greeting.candidate].path;
    link->silent_ticks = 0;
    meet(link, offer);
    enter(link, UCT_DGRAM_CONFIRMING);
}

void uct_dgram_accepted(struct uct_dgram_link *link)
{
    free(link->dialling);
    link->dialling = NULL;
    if (uct_dgram_open(link))
        uct_dgram_of(link)->base.host->ready(&link->base);
}

static void refused(struct uct_dgram_link *link, const struct uct_dgram_control *refusal)
{
    const ucs_status_t status = (ucs_status_t)refusal->verdict.status;

    if (refusal->sender != link->peer_token || link->state == UCT_DGRAM_OFFERED) {
        uct_dgram_of(link)->counters->replayed++;
    } else if (link->state == UCT_DGRAM_DIALLING) {
        uct_dgram_rule_out(link, refusal->verdict.candidate,
                           "belongs to another worker; the address is stale");
    } else if (link->state != UCT_DGRAM_CONFIRMING) {
        uct_dgram_end(link, UCS_ERR_CONNECTION_RESET, "has disconnected", UCT_DGRAM_GRACE);
    } else if (status != UNKNOWN_LINK) {
        uct_dgram_end(link, status, "refused the connection", 0);
    } else {
        /* The offer has lapsed, or became a link that is gone and whose data may yet arrive. */
        uct_dgram_new_epoch(link);
        link->peer_token = 0;
        enter(link, UCT_DGRAM_DIALLING);
    }
}

/* The other end */

static void dialled(struct uct_dgram *engine, const struct uct_dgram_control *dial,
                    const struct uct_dgram_path *source)
{
    const uint32_t candidate = dial->greeting.candidate;
    struct uct_dgram_path path = *source;

    if (dial->greeting.wanted != engine->setup.identity.instance) {
        engine->counters->foreign++;
        return refuse(engine, dial, source,
                      (struct uct_dgram_verdict){UCS_ERR_UNREACHABLE, candidate});
    }

    const size_t mtu = engine->offers < MAX_OFFERS ? engine->setup.driver->mtu(engine, &path) : 0;
    struct uct_dgram_link *link = mtu ? uct_dgram_new_link(engine, NULL) : NULL;

    if (!link) {
        engine->counters->unstored++;
        return;
    }
    link->path = path;
    meet(link, dial);

    struct uct_dgram_control offer = greet(link, UCT_DGRAM_OFFER, candidate, mtu);

    uct_dgram_send_control(engine, &link->path, &offer, sizeof(offer.greeting));
}

static void confirmed(struct uct_dgram_link *link, const struct uct_dgram_control *confirm)
{
    struct uct_dgram *engine = uct_dgram_of(link);

    if (link->state == UCT_DGRAM_OFFERED) {
        const ucs_status_t status = engine->base.host->accept(&link->base, confirm->hello);

        if (status != UCS_OK) {
            refuse(engine, confirm, &link->path, (struct uct_dgram_verdict){status, 0});
            return uct_dgram_free_link(link);
        }
        engine->offers--;
        link->silent_ticks = 0;
        uct_dgram_open(link);
    } else {
        engine->counters->replayed++;
    }
    uct_dgram_ack_now(link);
}

void uct_dgram_handshake(struct uct_dgram *engine, struct uct_dgram_link *link,
                         const struct uct_dgram_control *packet,
                         const struct uct_dgram_path *source)
{
    const enum uct_dgram_kind kind = packet->header.kind;

    if (kind == UCT_DGRAM_DIAL)
        dialled(engine, packet, source);
    else if (link && kind == UCT_DGRAM_OFFER)
        offered(link, packet);
    else if (link && kind == UCT_DGRAM_REFUSE)
        refused(link, packet);
    else if (link && link->state != UCT_DGRAM_ENDED && packet->sender == link->peer_token)
        confirmed(link, packet);
    else
        uct_dgram_disown(engine, packet, source);
}
