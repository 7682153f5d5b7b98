#include "ucp/datatype.h"

#include "ucs/log.h"

#include <inttypes.h>
#include <stdlib.h>

struct generic_type {
    ucp_generic_dt_ops_t ops;
    void *context;
};

static struct generic_type *generic_type(ucp_datatype_t datatype)
{
    return (struct generic_type *)(uintptr_t)(datatype & ~(ucp_datatype_t)UCP_DATATYPE_CLASS_MASK);
}

ucs_status_t ucp_dt_create_generic(const ucp_generic_dt_ops_t *ops, void *context,
                                   ucp_datatype_t *datatype)
{
    struct generic_type *type = malloc(sizeof(*type));

    if (!type)
        return UCS_ERR_NO_MEMORY;
    *type = (struct generic_type){*ops, context};
    *datatype = (uintptr_t)type | UCP_DATATYPE_GENERIC;
    return UCS_OK;
}

void ucp_dt_destroy(ucp_datatype_t datatype)
{
    if ((datatype & UCP_DATATYPE_CLASS_MASK) == UCP_DATATYPE_GENERIC)
        free(generic_type(datatype));
}

static ucs_status_t init_file(struct ucp_data *data, const weft_dt_file_t *file, size_t length)
{
    if (file->fd < 0 || !ucs_range_within(file->offset, length, 0, INT64_MAX))
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "descriptor %d cannot have %zu bytes at offset %" PRIu64, file->fd, length,
                        file->offset);
    ucp_data_init_plain(data, file->buffer, length);
    data->file = (struct uct_file){file->fd, (uintptr_t)file->buffer - file->offset};
    return UCS_OK;
}

ucs_status_t ucp_data_init(struct ucp_data *data, const void *buffer, size_t count,
                           const ucp_request_param_t *param, bool sending)
{
    const ucp_datatype_t datatype = ucp_param_datatype(param);
    const struct generic_type *type = generic_type(datatype);
    const ucp_dt_iov_t *pieces = buffer;
    size_t length = 0;

    ucp_data_init_plain(data, buffer, 0);
    if (param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE &&
        !ucp_is_host_memory(param->memory_type))
        return ucs_fail(UCS_ERR_UNSUPPORTED, "memory type %d is not supported. Use host memory.",
                        param->memory_type);
    switch (datatype & UCP_DATATYPE_CLASS_MASK) {
    case UCP_DATATYPE_CONTIG:
        length = ucp_plain_length(count, param, 0);
        if (length == SIZE_MAX && sending)
            return ucs_fail(UCS_ERR_INVALID_PARAM, "%zu elements do not fit in memory", count);
        break;
    case UCP_DATATYPE_IOV:
#pragma GCC unroll 8
        for (size_t i = 0; i < count; i++)
            length += pieces[i].length;
        data->piece_offset = 0;
        break;
    case UCP_DATATYPE_GENERIC:
        data->ops = &type->ops;
        data->state = sending ? type->ops.start_pack(type->context, buffer, count)
                              : type->ops.start_unpack(type->context, (void *)buffer, count);
        length = type->ops.packed_size(data->state);
        break;
    default:
        if (datatype == weft_dt_make_file() && sending)
            return count ? init_file(data, buffer, count) : UCS_OK;
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "datatype %#lx is not valid here. Use a contiguous, IOV or generic one.",
                        datatype);
    }
    data->kind = datatype & UCP_DATATYPE_CLASS_MASK;
    data->length = length;
    return UCS_OK;
}

void ucp_data_finish(struct ucp_data *data)
{
    if (data->kind != UCP_DATATYPE_GENERIC)
        return;
    data->kind = UCP_DATATYPE_CONTIG;
    data->ops->finish(data->state);
}

ucs_status_t ucp_dt_query(ucp_datatype_t datatype, ucp_datatype_attr_t *attr)
{
    const ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE,
                                       .datatype = datatype};
    const bool has_buffer = attr->field_mask & UCP_DATATYPE_ATTR_FIELD_BUFFER;
    struct ucp_data data;

    if (!(attr->field_mask & UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE))
        return UCS_OK;
    if (!has_buffer && (datatype & UCP_DATATYPE_CLASS_MASK) != UCP_DATATYPE_CONTIG)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "this datatype's size depends on a buffer. Give one.");

    const ucs_status_t status = ucp_data_init(
        &data, has_buffer ? attr->buffer : NULL,
        attr->field_mask & UCP_DATATYPE_ATTR_FIELD_COUNT ? attr->count : 1, &param, true);

    attr->packed_size = data.length;
    ucp_data_finish(&data);
    return status;
}

UCS_INLINE void copy_piece(char *flat, char *piece, size_t length, bool gather)
{
    ucs_copy(gather ? flat : piece, gather ? piece : flat, length);
}

UCS_INLINE void copy_pieces(struct ucp_data *data, char *flat, size_t length, bool gather)
{
    const ucp_dt_iov_t *piece = (const ucp_dt_iov_t *)data->buffer;
    size_t skip = data->piece_offset;

    if (!length)
        return;
    for (size_t size; (size = piece->length - skip) < length; piece++, skip = 0) {
        if (size)
            copy_piece(flat, (char *)piece->buffer + skip, size, gather);
        flat += size;
        length -= size;
    }
    copy_piece(flat, (char *)piece->buffer + skip, length, gather);
    data->buffer = (char *)piece;
    data->piece_offset = skip + length;
}

size_t ucp_data_pack(struct ucp_data *data, void *to, size_t length)
{
    length = MIN(length, ucp_data_left(data));
    if (!length)
        return 0;
    if (data->kind == UCP_DATATYPE_CONTIG) {
        ucs_copy(to, data->buffer + data->offset, length);
    } else if (data->kind == UCP_DATATYPE_IOV) {
        copy_pieces(data, to, length, true);
    } else {
        const size_t packed = data->ops->pack(data->state, data->offset, to, length);

        length = MIN(length, packed);
    }
    data->offset += length;
    return length;
}

ucs_status_t ucp_data_unpack_pieces(struct ucp_data *data, const void *from, size_t length)
{
    ucs_status_t status = UCS_OK;

    if (data->kind == UCP_DATATYPE_IOV)
        copy_pieces(data, (char *)from, length, false);
    else if (length)
        status = data->ops->unpack(data->state, data->offset, from, length);
    data->offset += length;
    return status;
}
