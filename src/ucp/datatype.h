/* A buffer of any datatype, read or written in order as a run of bytes. */
#ifndef UCP_DATATYPE_H
#define UCP_DATATYPE_H

#include "ucp/api/ucp.h"
#include "uct/uct.h"

#pragma GCC visibility push(hidden)

struct ucp_data {
    enum ucp_dt_type kind;
    char *buffer; /* for an IOV, the piece that `offset` is in */
    size_t length, offset;
    union {
        size_t piece_offset;
        struct uct_file file; /* of weft_dt_make_file, whose kind is contiguous */
        struct {
            const ucp_generic_dt_ops_t *ops;
            void *state;
        };
    };
};

UCS_INLINE ucp_datatype_t ucp_param_datatype(const ucp_request_param_t *param)
{
    return param->op_attr_mask & UCP_OP_ATTR_FIELD_DATATYPE ? param->datatype
                                                            : ucp_dt_make_contig(1);
}

/* UCS_MEMORY_TYPE_UNKNOWN was 5 before UCX 1.14. */
UCS_INLINE bool ucp_is_host_memory(ucs_memory_type_t type)
{
    return type == UCS_MEMORY_TYPE_HOST || type == UCS_MEMORY_TYPE_UNKNOWN || (int)type == 5;
}

/* The length of contiguous host memory; SIZE_MAX for anything else, or with any `excluded` flag. */
UCS_INLINE size_t ucp_plain_length(size_t count, const ucp_request_param_t *param,
                                   uint32_t excluded)
{
    const uint32_t mask = param->op_attr_mask;
    size_t length;

    if (!(mask & (UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_MEMORY_TYPE | excluded)))
        return count;

    const ucp_datatype_t datatype = ucp_param_datatype(param);

    if (mask & excluded || datatype & UCP_DATATYPE_CLASS_MASK ||
        (mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE && !ucp_is_host_memory(param->memory_type)) ||
        __builtin_mul_overflow(count, datatype >> UCP_DATATYPE_SHIFT, &length))
        return SIZE_MAX;
    return length;
}

UCS_INLINE void ucp_data_init_plain(struct ucp_data *data, const void *buffer, size_t length)
{
    data->kind = UCP_DATATYPE_CONTIG;
    data->buffer = (char *)buffer;
    data->length = length;
    data->offset = 0;
}

UCS_INLINE size_t ucp_data_left(const struct ucp_data *data)
{
    return data->length - data->offset;
}

/* On failure, which is logged, the data is left empty. */
ucs_status_t ucp_data_init(struct ucp_data *data, const void *buffer, size_t count,
                           const ucp_request_param_t *param, bool sending);
/* Ends a generic datatype's state; harmless to repeat. */
void ucp_data_finish(struct ucp_data *data);
/* Packs up to `length` of the bytes left. Only a generic datatype gives fewer. */
size_t ucp_data_pack(struct ucp_data *data, void *to, size_t length);
ucs_status_t ucp_data_unpack_pieces(struct ucp_data *data, const void *from, size_t length);

/* `length` is at most what is left. */
UCS_INLINE ucs_status_t ucp_data_unpack(struct ucp_data *data, const void *from, size_t length)
{
    if (ucs_unlikely(data->kind != UCP_DATATYPE_CONTIG))
        return ucp_data_unpack_pieces(data, from, length);
    if (length)
        ucs_copy(data->buffer + data->offset, from, length);
    data->offset += length;
    return UCS_OK;
}

#pragma GCC visibility pop

#endif
