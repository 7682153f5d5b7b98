/* Injected faults. Each QP draws from its own random sequence, so that what happens to its packets
 * does not depend on how they interleave with those of others. */
#include "sim/sim.h"

static STAILQ_HEAD(, fault) faults = STAILQ_HEAD_INITIALIZER(faults);

/* SplitMix64, scaled to [0, 1). */
static double uniform(uint64_t *state)
{
    uint64_t bits = *state += UINT64_C(0x9e3779b97f4a7c15);

    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return (double)((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

void fault_add(const struct fault *fault)
{
    struct fault *copy = memcpy(sim_allocate(sizeof(*copy)), fault, sizeof(*copy));

    STAILQ_INSERT_TAIL(&faults, copy, link);
}

void faults_clear(void)
{
    while (!STAILQ_EMPTY(&faults)) {
        struct fault *fault = STAILQ_FIRST(&faults);

        STAILQ_REMOVE_HEAD(&faults, link);
        free(fault);
    }
}

/* Datagrams have no acknowledgements, and fail only for a rule that names their type. */
static bool concerns(const struct fault *fault, const struct qp *qp)
{
    return fault->count && (fault->qpn == NEVER || fault->qpn == qp->object.number) &&
           (fault->adapter == NEVER || fault->adapter == qp->object.context->adapter) &&
           (fault->type == NEVER || fault->type == qp->type) &&
           (qp->type != QP_UD || fault->kind == FAULT_DROP || fault->kind == FAULT_DELAY ||
            (fault->kind == FAULT_FAIL && fault->type == QP_UD));
}

bool faults_concern(const struct qp *qp)
{
    const struct fault *fault;

    STAILQ_FOREACH (fault, &faults, link)
        if (concerns(fault, qp))
            return true;
    return false;
}

/* The fault that strikes a packet, or the response to it, or NULL. */
const struct fault *fault_draw(struct qp *qp, uint32_t psn, bool response)
{
    static const char *const names[] = {"", "drop", "lose-acks", "delay", "fail"};
    struct fault *fault;

    STAILQ_FOREACH (fault, &faults, link) {
        if (!concerns(fault, qp) || (fault->kind == FAULT_LOSE_ACK) != response ||
            (fault->kind == FAULT_DELAY && qp->delayed) ||
            (fault->psn != NEVER && fault->psn != psn))
            continue;
        fault->psn = NEVER;
        if (fault->after) {
            fault->after--;
        } else if (uniform(&qp->random) < fault->rate) {
            fault->count--;
            fabric.counters[COUNT_FAULTS]++;
            trace(&qp->object, "fault '%s' at PSN %#x", names[fault->kind], psn);
            return fault;
        }
    }
    return NULL;
}

/* Fails one of the target's ready QPs, chosen at random. Returns its number, or 0. */
uint32_t fault_kill(const struct fault *target)
{
    static uint64_t kills;
    uint64_t random = sim_options.seed ^ ++kills << 40;
    struct qp *victim = NULL;
    struct object *object;
    unsigned candidates = 0;

    LIST_FOREACH (object, &fabric.objects[OBJECT_QP], of_type) {
        struct qp *qp = (struct qp *)object;

        if (qp->state == IBV_QPS_RTS && concerns(target, qp) && uniform(&random) * ++candidates < 1)
            victim = qp;
    }
    if (!victim)
        return 0;
    fabric.counters[COUNT_FAULTS]++;
    event_raise(&victim->object, IBV_EVENT_QP_FATAL);
    qp_enter_error(victim);
    return victim->object.number;
}
