/* Open MPI's reports of unmapped memory. Nothing here depends on them, so they need no action. */
#include "ucm/api/ucm.h"

void ucm_set_external_event(int events)
{
    (void)events;
}

void ucm_vm_munmap(void *address, size_t length)
{
    (void)address, (void)length;
}

ucs_status_t ucm_test_events(int events)
{
    (void)events;
    return UCS_OK;
}

ucs_status_t ucm_test_external_events(int events)
{
    (void)events;
    return UCS_OK;
}
