/* Datatypes: what the buffer and count of a call stand for. */
#ifndef UCP_API_UCP_DATATYPE_H
#define UCP_API_UCP_DATATYPE_H

#include <ucp/api/ucp_def.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A datatype keeps its class in the low bits, and above them an element size or a pointer. */
enum ucp_dt_type {
    UCP_DATATYPE_CONTIG = 0,
    UCP_DATATYPE_STRIDED = 1, /* reserved */
    UCP_DATATYPE_IOV = 2,
    UCP_DATATYPE_SGL = 4,
    UCP_DATATYPE_GENERIC = 7,

    UCP_DATATYPE_SHIFT = 3,
    UCP_DATATYPE_CLASS_MASK = 7
};

/* count elements of `size` bytes, back to back. */
#define ucp_dt_make_contig(size)                                                                   \
    (UCP_DATATYPE_CONTIG | (ucp_datatype_t)(size) << UCP_DATATYPE_SHIFT)

/* An array of count ucp_dt_iov_t, which has to last as long as the operation. */
#define ucp_dt_make_iov() ((ucp_datatype_t)UCP_DATATYPE_IOV)

typedef struct ucp_dt_iov {
    void *buffer;
    size_t length;
} ucp_dt_iov_t;

/* For puts and gets of many pieces: one of the two structures below, with count entries per array.
 */
#define ucp_dt_make_sgl() ((ucp_datatype_t)UCP_DATATYPE_SGL)

typedef struct {
    uint64_t field_mask;
    void *const *buffers;
    const size_t *lengths;
    const ucp_mem_h *memhs;
    const size_t *counts;
    const size_t *strides;
} ucp_dt_local_sgl_t;

enum ucp_dt_local_sgl_field {
    UCP_DT_LOCAL_SGL_FIELD_BUFFERS = 0x01,
    UCP_DT_LOCAL_SGL_FIELD_LENGTHS = 0x02,
    UCP_DT_LOCAL_SGL_FIELD_MEMHS = 0x04,
    UCP_DT_LOCAL_SGL_FIELD_COUNTS = 0x08,
    UCP_DT_LOCAL_SGL_FIELD_STRIDES = 0x10
};

typedef struct {
    uint64_t field_mask;
    const uint64_t *remote_addrs;
    const size_t *lengths;
    const ucp_rkey_h *rkeys;
} ucp_dt_remote_sgl_t;

enum ucp_dt_remote_sgl_field {
    UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS = 0x1,
    UCP_DT_REMOTE_SGL_FIELD_LENGTHS = 0x2,
    UCP_DT_REMOTE_SGL_FIELD_RKEYS = 0x4
};

/* Weft's own, for sending: count bytes of a mapped file. The call's buffer points to a
 * weft_dt_file_t, which is read during the call only. Where it can, the library takes the bytes
 * through the descriptor, and so leaves the mapping's pages untouched. The descriptor and the
 * mapping have to last as long as the operation. */
#define weft_dt_make_file() ((ucp_datatype_t)0x57656674 << UCP_DATATYPE_SHIFT | 6)

typedef struct weft_dt_file {
    const void *buffer; /* the first byte, in a MAP_SHARED mapping */
    uint64_t offset;    /* the same byte, in the file */
    int fd;             /* open for reading */
} weft_dt_file_t;

/* A layout that only the caller understands. Each operation calls one of the start functions when
 * it is posted, passes the state it got to the others, and calls finish once. */
typedef struct ucp_generic_dt_ops {
    void *(*start_pack)(void *context, const void *buffer, size_t count);
    void *(*start_unpack)(void *context, void *buffer, size_t count);
    size_t (*packed_size)(void *state);
    /* Returns the bytes written, which may be fewer than there is room for. */
    size_t (*pack)(void *state, size_t offset, void *to, size_t room);
    ucs_status_t (*unpack)(void *state, size_t offset, const void *from, size_t length);
    void (*finish)(void *state);
} ucp_generic_dt_ops_t;

/* ops is copied. */
ucs_status_t ucp_dt_create_generic(const ucp_generic_dt_ops_t *ops, void *context,
                                   ucp_datatype_t *datatype_p);

/* Harmless on the other classes. */
void ucp_dt_destroy(ucp_datatype_t datatype);

typedef struct ucp_datatype_attr {
    uint64_t field_mask;
    size_t packed_size; /* the answer: bytes on the wire */
    const void *buffer; /* an input, unless the type is contiguous */
    size_t count;       /* an input; 1 if absent */
} ucp_datatype_attr_t;

enum ucp_datatype_attr_field {
    UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = 0x1,
    UCP_DATATYPE_ATTR_FIELD_BUFFER = 0x2,
    UCP_DATATYPE_ATTR_FIELD_COUNT = 0x4
};

ucs_status_t ucp_dt_query(ucp_datatype_t datatype, ucp_datatype_attr_t *attr);

#ifdef __cplusplus
}
#endif

#endif
