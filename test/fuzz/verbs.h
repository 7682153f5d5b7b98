/*
 * An adapter that takes the place of libibverbs and sends nothing. A fuzz target decides what it
 * receives, and when its work completes.
 */
#ifndef TEST_FUZZ_VERBS_H
#define TEST_FUZZ_VERBS_H

#include <infiniband/verbs.h>
#include <stdbool.h>

extern struct ibv_context fake_context;
/* Those that have been created and not destroyed. */
extern int fake_objects;

/* Nothing comes if the QP cannot receive, or has no buffer. */
void fake_receive(uint32_t qp_num, uint32_t immediate, const void *bytes, size_t length);
/* Ends the oldest `count` requests. Unless `status` is success, the QP then fails with it. */
void fake_complete(struct ibv_qp *qp, unsigned count, enum ibv_wc_status status);

#endif
