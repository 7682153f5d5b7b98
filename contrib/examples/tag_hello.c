/* One process sends a tagged message. The other learns its length by a probe, then receives it. */
#include "example.h"

enum {
    GREETING_TAG = 7
};

static void sender(int channel)
{
    static const char text[] = "Hello from Weft";
    struct node node = start_node(UCP_FEATURE_TAG);
    ucp_ep_h ep = connect_pair(node.worker, channel);

    check(finish(node.worker, ucp_tag_send_nbx(ep, text, sizeof(text), GREETING_TAG, &defaults)),
          "send");
    check(finish(node.worker, ucp_ep_close_nbx(ep, &defaults)), "close");
    stop_node(node);
}

static void receiver(int channel)
{
    struct node node = start_node(UCP_FEATURE_TAG);
    ucp_ep_h ep = connect_pair(node.worker, channel);
    ucp_tag_recv_info_t info;
    ucp_tag_message_h message;

    while (!(message = ucp_tag_probe_nb(node.worker, GREETING_TAG, UINT64_MAX, 1, &info)))
        ucp_worker_progress(node.worker);

    char *text = malloc(info.length);

    check(text ? UCS_OK : UCS_ERR_NO_MEMORY, "allocate");
    check(finish(node.worker,
                 ucp_tag_msg_recv_nbx(node.worker, text, info.length, message, &defaults)),
          "receive");
    printf("received \"%.*s\"\n", (int)info.length, text);
    free(text);
    check(finish(node.worker, ucp_ep_close_nbx(ep, &defaults)), "close");
    stop_node(node);
}

int main(void)
{
    return run_pair(receiver, sender);
}
