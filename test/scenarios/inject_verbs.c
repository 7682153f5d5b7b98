/* The same for the RDMA module, which is linked in so that its calls come here too. */
#include "inject.h"

#include "sim/control.h"
#include "uct/uct.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>

void *__real_dlopen(const char *path, int flags), *__wrap_dlopen(const char *path, int flags);
void *__wrap_dlsym(void *module, const char *name);

void *__wrap_dlopen(const char *path, int flags)
{
    return __real_dlopen(strstr(path, "/ib.so") ? NULL : path, flags);
}

void *__wrap_dlsym(void *module, const char *name)
{
    (void)module;
    return strcmp(name, "weft_ib_probe") == 0 ? (void *)weft_ib_probe : NULL;
}

long inject_adapter_objects(void)
{
    static const char *const kinds[] = {"pds",      "ahs", "uars", "keys",
                                        "channels", "cqs", "srqs", "qps"};
    long count = 0;

    for (size_t i = 0; i < ucs_count_of(kinds) && getenv(WEFT_SIM_VARIABLE); i++)
        count += weft_sim("count of=%s", kinds[i]);
    return count;
}

#define CREATION(name) INJECT(name, ENOMEM, 0, )
#define COMMAND(name, error) INJECT(name, error, error, )

/* Some verbs are inline, and call the provider through the context. */
#define OPERATION(name, failure)                                                                   \
    static long (*__real_##name)(INJECT_ARGUMENTS);                                                \
    static INJECT_BODY(name, ENOMEM, failure, )
#define DIVERT(table, name) divert(&(table)->name, &__real_##name, __wrap_##name)

OPERATION(alloc_parent_domain, 0)
OPERATION(alloc_td, 0)
OPERATION(query_port, ENOMEM)

static void divert(void *operation, void *real, long (*wrapper)(INJECT_ARGUMENTS))
{
    memcpy(real, operation, sizeof(wrapper));
    memcpy(operation, &wrapper, sizeof(wrapper));
}

static void divert_operations(struct ibv_context *context)
{
    if (!context)
        return;
    DIVERT(verbs_get_ctx(context), alloc_parent_domain);
    DIVERT(verbs_get_ctx(context), alloc_td);
    DIVERT(verbs_get_ctx(context), query_port);
}

INJECT(ibv_open_device, EMFILE, 0, divert_operations((struct ibv_context *)result))
CREATION(ibv_alloc_pd)
CREATION(ibv_create_ah)
CREATION(ibv_create_comp_channel)
CREATION(ibv_create_cq)
CREATION(ibv_create_qp)
CREATION(ibv_create_srq)
CREATION(ibv_get_device_list)
CREATION(ibv_reg_mr_iova2)
COMMAND(_ibv_query_gid_ex, EIO)
COMMAND(ibv_query_device, EIO)
COMMAND(mlx5dv_devx_general_cmd, EIO)
COMMAND(mlx5dv_query_device, EIO)
CREATION(mlx5dv_create_cq)
CREATION(mlx5dv_create_qp)
CREATION(mlx5dv_devx_obj_create)
/* Stopping a QP is no part of set-up, and takes no memory. */
COMMAND(ibv_modify_qp, ((struct ibv_qp_attr *)b)->qp_state == IBV_QPS_ERR ? 0 : ENOMEM)
