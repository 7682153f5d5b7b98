/* UCP for Java. Only `signal` is called from any thread but the worker's own. */
#include "jni_util.h"

#include <ucp/api/ucp.h>

#include <netinet/in.h>
#include <stdbool.h>
#include <stdlib.h>

enum {
    /* Then Java's queued work has its turn, however busy the peers keep us. */
    POLLS_PER_TURN = 16,
    HEADER_MAX = org_weft_ucp_Native_HEADER_MAX,
};

struct worker {
    ucp_context_h context;
    ucp_worker_h ucp;
    JNIEnv *env;
    jobject owner;
    jmethodID on_completion, on_message, on_client, on_failure;
    bool has_news;
};

/* What a callback needs beyond the arguments that UCP gives it. */
struct port {
    struct worker *worker;
    ucp_listener_h listener;
    jint id;
};

static bool check(JNIEnv *env, ucs_status_t status)
{
    if (status != UCS_OK)
        throw_io(env, ucs_status_string(status));
    return status == UCS_OK;
}

static ucp_worker_h ucp_of(jlong handle)
{
    return ((struct worker *)pointer_of(handle))->ucp;
}

/* Java catches what its handlers throw. What is left, such as lack of memory, ends the worker. */
static void call_java(struct worker *worker, jmethodID method, ...)
{
    JNIEnv *env = worker->env;
    va_list arguments;

    worker->has_news = true;
    va_start(arguments, method);
    if (!(*env)->ExceptionCheck(env))
        (*env)->CallVoidMethodV(env, worker->owner, method, arguments);
    va_end(arguments);
}

jstring NATIVE(describe)(JNIEnv *env, jclass class, jint status)
{
    return (*env)->NewStringUTF(env, ucs_status_string(status));
}

/* Workers */

static ucs_status_t apply_setting(JNIEnv *env, ucp_config_t *config, jstring name, jstring value)
{
    const char *name_text = (*env)->GetStringUTFChars(env, name, NULL);
    const char *value_text = name_text ? (*env)->GetStringUTFChars(env, value, NULL) : NULL;
    const ucs_status_t status =
        value_text ? ucp_config_modify(config, name_text, value_text) : UCS_ERR_NO_MEMORY;

    (*env)->ReleaseStringUTFChars(env, name, name_text);
    (*env)->ReleaseStringUTFChars(env, value, value_text);
    return status;
}

static ucs_status_t open_context(JNIEnv *env, jobjectArray settings, ucp_context_h *context)
{
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                 .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP};
    ucp_config_t *config;
    ucs_status_t status = ucp_config_read(NULL, NULL, &config);

    if (status != UCS_OK)
        return status;
    for (jsize i = 0; status == UCS_OK && i < (*env)->GetArrayLength(env, settings); i += 2) {
        jstring name = (*env)->GetObjectArrayElement(env, settings, i);
        jstring value = (*env)->GetObjectArrayElement(env, settings, i + 1);

        status = apply_setting(env, config, name, value);
        (*env)->DeleteLocalRef(env, name);
        (*env)->DeleteLocalRef(env, value);
    }
    if (status == UCS_OK)
        status = ucp_init(&params, config, context);
    ucp_config_release(config);
    return status;
}

jlong NATIVE(open)(JNIEnv *env, jclass class, jobject owner, jobjectArray settings)
{
    jclass type = (*env)->GetObjectClass(env, owner);
    struct worker *worker = malloc(sizeof(*worker));

    if (!worker) {
        check(env, UCS_ERR_NO_MEMORY);
        return 0;
    }
    *worker = (struct worker){
        .env = env,
        .on_completion = (*env)->GetMethodID(env, type, "onCompletion", "(JI)V"),
        .on_message = (*env)->GetMethodID(env, type, "onMessage", "(I[BJJJ)V"),
        .on_client = (*env)->GetMethodID(env, type, "onClient", "(JJ)V"),
        .on_failure = (*env)->GetMethodID(env, type, "onFailure", "(JI)V"),
    };
    if (check(env, open_context(env, settings, &worker->context))) {
        if (check(env,
                  ucp_worker_create(worker->context, &(ucp_worker_params_t){0}, &worker->ucp))) {
            worker->owner = (*env)->NewGlobalRef(env, owner);
            return handle_of(worker);
        }
        ucp_cleanup(worker->context);
    }
    free(worker);
    return 0;
}

void NATIVE(close)(JNIEnv *env, jclass class, jlong handle)
{
    struct worker *worker = pointer_of(handle);

    ucp_worker_destroy(worker->ucp);
    ucp_cleanup(worker->context);
    (*env)->DeleteGlobalRef(env, worker->owner);
    free(worker);
}

jbyteArray NATIVE(address)(JNIEnv *env, jclass class, jlong worker)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};

    if (!check(env, ucp_worker_query(ucp_of(worker), &attr)))
        return NULL;

    jbyteArray bytes = (*env)->NewByteArray(env, (jsize)attr.address_length);

    if (bytes)
        (*env)->SetByteArrayRegion(env, bytes, 0, (jsize)attr.address_length,
                                   (const jbyte *)attr.address);
    ucp_worker_release_address(ucp_of(worker), attr.address);
    return bytes;
}

void NATIVE(progress)(JNIEnv *env, jclass class, jlong handle, jboolean may_sleep)
{
    struct worker *worker = pointer_of(handle);

    /* Repeated empty polls make the library yield the core, which a sleep does better. */
    worker->has_news = false;
    for (unsigned polls = 0; ucp_worker_progress(worker->ucp);)
        if (worker->has_news || ++polls == POLLS_PER_TURN)
            return;
    if (may_sleep && !worker->has_news)
        check(env, ucp_worker_wait(worker->ucp));
}

void NATIVE(signal)(JNIEnv *env, jclass class, jlong worker)
{
    ucp_worker_signal(ucp_of(worker));
}

/* Connections */

static void on_failure(void *worker, ucp_ep_h ep, ucs_status_t status)
{
    call_java(worker, ((struct worker *)worker)->on_failure, handle_of(ep), (jint)status);
}

static jlong open_endpoint(JNIEnv *env, jlong worker, ucp_ep_params_t params)
{
    ucp_ep_h ep = NULL;

    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = (ucp_err_handler_t){on_failure, pointer_of(worker)};
    check(env, ucp_ep_create(ucp_of(worker), &params, &ep));
    return handle_of(ep);
}

/* `ip` has 4 or 16 bytes. */
static ucs_sock_addr_t socket_address(JNIEnv *env, jbyteArray ip, jint scope, jint port,
                                      struct sockaddr_storage *storage)
{
    struct sockaddr_in *v4 = (struct sockaddr_in *)storage;
    struct sockaddr_in6 *v6 = (struct sockaddr_in6 *)storage;

    if ((*env)->GetArrayLength(env, ip) == sizeof(v4->sin_addr)) {
        *v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port)};
        (*env)->GetByteArrayRegion(env, ip, 0, sizeof(v4->sin_addr), (jbyte *)&v4->sin_addr);
        return (ucs_sock_addr_t){(struct sockaddr *)v4, sizeof(*v4)};
    }
    *v6 = (struct sockaddr_in6){
        .sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_scope_id = scope};
    (*env)->GetByteArrayRegion(env, ip, 0, sizeof(v6->sin6_addr), (jbyte *)&v6->sin6_addr);
    return (ucs_sock_addr_t){(struct sockaddr *)v6, sizeof(*v6)};
}

jlong NATIVE(connectToWorker)(JNIEnv *env, jclass class, jlong worker, jobject address)
{
    return open_endpoint(
        env, worker,
        (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                          .address = (*env)->GetDirectBufferAddress(env, address)});
}

jlong NATIVE(connectToListener)(JNIEnv *env, jclass class, jlong worker, jbyteArray ip, jint scope,
                                jint port)
{
    struct sockaddr_storage storage;

    return open_endpoint(
        env, worker,
        (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
                          .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                          .sockaddr = socket_address(env, ip, scope, port, &storage)});
}

jlong NATIVE(accept)(JNIEnv *env, jclass class, jlong worker, jlong client)
{
    return open_endpoint(env, worker,
                         (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST,
                                           .conn_request = pointer_of(client)});
}

static void on_client(ucp_conn_request_h client, void *argument)
{
    const struct port *port = argument;

    call_java(port->worker, port->worker->on_client, handle_of(port), handle_of(client));
}

static struct port *new_port(JNIEnv *env, jlong worker, jint id)
{
    struct port *port = malloc(sizeof(*port));

    if (port)
        *port = (struct port){.worker = pointer_of(worker), .id = id};
    else
        check(env, UCS_ERR_NO_MEMORY);
    return port;
}

static jlong keep_port(JNIEnv *env, struct port *port, ucs_status_t status)
{
    if (check(env, status))
        return handle_of(port);
    free(port);
    return 0;
}

jlong NATIVE(listen)(JNIEnv *env, jclass class, jlong worker, jbyteArray ip, jint scope,
                     jint number)
{
    struct sockaddr_storage storage;
    const ucs_sock_addr_t address = socket_address(env, ip, scope, number, &storage);
    struct port *port = new_port(env, worker, 0);
    const ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                                        UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                          .sockaddr = address,
                                          .conn_handler = {on_client, port}};

    return port
               ? keep_port(env, port, ucp_listener_create(ucp_of(worker), &params, &port->listener))
               : 0;
}

jint NATIVE(portNumber)(JNIEnv *env, jclass class, jlong port)
{
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};

    check(env, ucp_listener_query(((struct port *)pointer_of(port))->listener, &attr));
    /* Both families keep it in the same place. */
    return ntohs(((const struct sockaddr_in *)&attr.sockaddr)->sin_port);
}

void NATIVE(closePort)(JNIEnv *env, jclass class, jlong handle)
{
    struct port *port = pointer_of(handle);

    if (port->listener)
        ucp_listener_destroy(port->listener);
    free(port);
}

/* Operations. Each gives 0 if it is done, a negative status, or a request that will be reported. */

static void on_completion(void *request, ucs_status_t status, void *worker)
{
    call_java(worker, ((struct worker *)worker)->on_completion, handle_of(request), (jint)status);
    ucp_request_free(request);
}

static void on_arrival(void *request, ucs_status_t status, size_t length, void *worker)
{
    on_completion(request, status, worker);
}

static ucp_request_param_t reporting_to(jlong worker, uint32_t flags)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                 UCP_OP_ATTR_FIELD_USER_DATA |
                                                 UCP_OP_ATTR_FIELD_FLAGS,
                                 .flags = flags,
                                 .cb.send = on_completion,
                                 .user_data = pointer_of(worker)};
}

jlong NATIVE(disconnect)(JNIEnv *env, jclass class, jlong worker, jlong ep, jboolean force)
{
    const ucp_request_param_t param = reporting_to(worker, force ? UCP_EP_CLOSE_FLAG_FORCE : 0);

    return handle_of(ucp_ep_close_nbx(pointer_of(ep), &param));
}

jlong NATIVE(send)(JNIEnv *env, jclass class, jlong worker, jlong ep, jint id, jbyteArray header,
                   jobject data, jint fd, jlong offset)
{
    ucp_request_param_t param =
        reporting_to(worker, UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_COPY_HEADER);
    const jsize header_length = (*env)->GetArrayLength(env, header);
    const weft_dt_file_t file = {(*env)->GetDirectBufferAddress(env, data), offset, fd};
    jbyte copy[HEADER_MAX];

    if (fd >= 0) {
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
        param.datatype = weft_dt_make_file();
    }
    (*env)->GetByteArrayRegion(env, header, 0, header_length, copy);
    return handle_of(ucp_am_send_nbx(pointer_of(ep), id, copy, header_length,
                                     fd >= 0 ? &file : file.buffer,
                                     (*env)->GetDirectBufferCapacity(env, data), &param));
}

static ucs_status_t on_message(void *argument, const void *header, size_t header_length, void *data,
                               size_t length, const ucp_am_recv_param_t *param)
{
    const struct port *port = argument;
    JNIEnv *env = port->worker->env;
    jbyteArray bytes =
        (*env)->ExceptionCheck(env) ? NULL : (*env)->NewByteArray(env, (jsize)header_length);

    if (!bytes)
        return UCS_ERR_NO_MEMORY;
    if (header_length)
        (*env)->SetByteArrayRegion(env, bytes, 0, (jsize)header_length, header);
    call_java(port->worker, port->worker->on_message, port->id, bytes, handle_of(data),
              (jlong)length,
              param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP ? handle_of(param->reply_ep) : 0);
    (*env)->DeleteLocalRef(env, bytes);
    return UCS_INPROGRESS;
}

jlong NATIVE(handle)(JNIEnv *env, jclass class, jlong worker, jint id)
{
    struct port *port = new_port(env, worker, id);
    const ucp_am_handler_param_t param = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = id,
        .flags = UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA,
        .cb = on_message,
        .arg = port};

    return port ? keep_port(env, port, ucp_worker_set_am_recv_handler(ucp_of(worker), &param)) : 0;
}

jlong NATIVE(receive)(JNIEnv *env, jclass class, jlong worker, jlong data, jobject target)
{
    ucp_request_param_t param = reporting_to(worker, 0);

    param.cb.recv_am = on_arrival;
    return handle_of(ucp_am_recv_data_nbx(ucp_of(worker), pointer_of(data),
                                          (*env)->GetDirectBufferAddress(env, target),
                                          (*env)->GetDirectBufferCapacity(env, target), &param));
}

void NATIVE(discard)(JNIEnv *env, jclass class, jlong worker, jlong data)
{
    ucp_am_data_release(ucp_of(worker), pointer_of(data));
}
