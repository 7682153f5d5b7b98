/* Notices of unmapped memory, as far as Open MPI uses them. Weft itself patches nothing in libc. */
#ifndef UCM_API_UCM_H
#define UCM_API_UCM_H

#include <ucs/type/status.h>

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum ucm_event_type {
    UCM_EVENT_NONE = 0,
    UCM_EVENT_VM_MAPPED = 0x10000,
    UCM_EVENT_VM_UNMAPPED = 0x20000
} ucm_event_type_t;

/* The caller promises to report these events itself. */
void ucm_set_external_event(int events);

/* Such a report. Safe from any thread and from inside an allocator. */
void ucm_vm_munmap(void *address, size_t length);

/* Both answer whether it is safe to unmap memory that was used for communication. */
ucs_status_t ucm_test_events(int events);
ucs_status_t ucm_test_external_events(int events);

#ifdef __cplusplus
}
#endif

#endif
