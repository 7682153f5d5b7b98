/* One process opens a structure to the other, which writes it, reads it and counts in it. */
#include "example.h"

#include <inttypes.h>

enum {
    FEATURES = UCP_FEATURE_RMA | UCP_FEATURE_AMO64 | UCP_FEATURE_TAG
};

struct board {
    uint64_t visits;
    char note[32];
};

static void owner(int channel)
{
    static struct board board = {.visits = 41};
    struct node node = start_node(FEATURES);
    ucp_ep_h ep = connect_pair(node.worker, channel);
    ucp_mem_map_params_t region = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = &board,
        .length = sizeof(board),
    };
    uint64_t address = (uintptr_t)&board;
    ucp_mem_h memh;
    size_t key_length;
    void *key;

    check(ucp_mem_map(node.context, &region, &memh), "map");
    check(ucp_rkey_pack(node.context, memh, &key, &key_length), "pack the key");
    tell(channel, key, key_length);
    tell(channel, &address, sizeof(address));
    ucp_rkey_buffer_release(key);

    /* One-sided operations raise no event here, so the visitor says when it is done. */
    check(finish(node.worker, ucp_tag_recv_nbx(node.worker, NULL, 0, 0, 0, &defaults)), "wait");
    printf("the note says \"%s\" after %" PRIu64 " visits\n", board.note, board.visits);
    check(finish(node.worker, ucp_ep_close_nbx(ep, &defaults)), "close");
    check(ucp_mem_unmap(node.context, memh), "unmap");
    stop_node(node);
}

static void visitor(int channel)
{
    static const char note[] = "I was here";
    struct node node = start_node(FEATURES);
    ucp_ep_h ep = connect_pair(node.worker, channel);
    uint64_t board, one = 1, before = 0;
    ucp_request_param_t fetch = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
        .datatype = ucp_dt_make_contig(sizeof(one)),
        .reply_buffer = &before,
    };
    char key[1024], copy[sizeof(note)];
    ucp_rkey_h rkey;

    hear(channel, key, sizeof(key));
    hear(channel, &board, sizeof(board));
    check(ucp_ep_rkey_unpack(ep, key, &rkey), "unpack the key");

    uint64_t its_note = board + offsetof(struct board, note);

    check(finish(node.worker, ucp_put_nbx(ep, note, sizeof(note), its_note, rkey, &defaults)),
          "put");
    check(
        finish(node.worker, ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &one, 1, board, rkey, &fetch)),
        "add");
    check(finish(node.worker, ucp_ep_flush_nbx(ep, &defaults)), "flush");
    check(finish(node.worker, ucp_get_nbx(ep, copy, sizeof(copy), its_note, rkey, &defaults)),
          "get");
    printf("read back \"%s\"; %" PRIu64 " visits before mine\n", copy, before);
    ucp_rkey_destroy(rkey);
    check(finish(node.worker, ucp_tag_send_nbx(ep, NULL, 0, 0, &defaults)), "say goodbye");
    check(finish(node.worker, ucp_ep_close_nbx(ep, &defaults)), "close");
    stop_node(node);
}

int main(void)
{
    return run_pair(owner, visitor);
}
