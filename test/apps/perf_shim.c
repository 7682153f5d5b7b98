/* A libucp that passes everything to the one it is linked against, but misbehaves as SHIM says. */
#include <ucp/api/ucp.h>

#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

static int is(const char *fault)
{
    return getenv("SHIM") && strcmp(getenv("SHIM"), fault) == 0;
}

static void misbehave(const void *buffer, size_t count)
{
    char byte = 0;
    struct iovec iov = {&byte, 1};

    if (count == 0)
        return;
    if (is("corrupt"))
        ((char *)buffer)[count - 1] ^= 1;
    if (is("slow"))
        usleep(2000);
    if (is("die"))
        raise(SIGKILL);
    if (is("hang"))
        pause();
    if (is("copy") && process_vm_readv(getpid(), &iov, 1, &iov, 1, 0) != 1)
        _exit(9);
    if (is("aligned") && (uintptr_t)buffer % 64 != 0)
        _exit((uintptr_t)buffer % 64);
}

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t *param)
{
    misbehave(buffer, count);
    return REAL(ucp_tag_send_nbx)(ep, buffer, count, tag, param);
}

ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void *header, size_t header_length,
                                 const void *buffer, size_t count, const ucp_request_param_t *param)
{
    misbehave(buffer, count);
    return REAL(ucp_am_send_nbx)(ep, id, header, header_length, buffer, count, param);
}

ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t address,
                             ucp_rkey_h key, const ucp_request_param_t *param)
{
    return REAL(ucp_put_nbx)(ep, buffer, count - is("corrupt"), address, key, param);
}

ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t count, uint64_t address,
                             ucp_rkey_h key, const ucp_request_param_t *param)
{
    return REAL(ucp_get_nbx)(ep, buffer, count - is("corrupt"), address, key, param);
}

ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep, ucp_atomic_op_t op, const void *buffer,
                                   size_t count, uint64_t address, ucp_rkey_h key,
                                   const ucp_request_param_t *param)
{
    op = is("corrupt") ? UCP_ATOMIC_OP_XOR : op;
    return REAL(ucp_atomic_op_nbx)(ep, op, buffer, count, address, key, param);
}

void ucp_ep_print_info(ucp_ep_h ep, FILE *stream)
{
    (void)ep;
    fputs("#\n#   mtu: 1400\n#   retransmissions: 21\n", stream);
}
