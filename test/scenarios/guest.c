/*
 * guest LIBRARY: loads the library into a process whose threads are allocating, starts a worker,
 * cleans up and unloads it. Code, relocations and signal handling must stay as they were.
 */
#include <ucp/api/ucp.h>

#include <dlfcn.h>
#include <err.h>
#include <link.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define FIND(library, name) ((__typeof__(name) *)dlsym(library, #name))

enum {
    THREADS = 8
};

struct state {
    size_t objects; /* that were loaded at the start */
    uint64_t code, signals;
};

static atomic_bool stop;

static void check(bool condition, const char *what)
{
    if (!condition)
        errx(EXIT_FAILURE, "expected %s", what);
}

static void *allocate(void *unused)
{
    for (unsigned i = 0; !stop; i++) {
        void *volatile block = malloc((size_t)1 << i % 22);

        free(block);
        usleep(50);
    }
    return unused;
}

/* A sanitizer has poisoned the gaps between constants. */
__attribute__((no_sanitize_address)) static uint64_t add_bytes(uint64_t hash, const char *start,
                                                               size_t size)
{
    for (size_t i = 0; i < size; i++)
        hash = hash * 31 + (uint8_t)start[i];
    return hash;
}

/* Under LD_BIND_NOW, the table of calls to other objects is final too. */
static uint64_t add_calls(uint64_t hash, const ElfW(Dyn) * entries)
{
    const char *table = NULL;
    size_t count = 0;

    for (; entries->d_tag != DT_NULL; entries++) {
        if (entries->d_tag == DT_PLTGOT)
            table = (const char *)entries->d_un.d_ptr;
        if (entries->d_tag == DT_PLTRELSZ)
            count = entries->d_un.d_val / sizeof(ElfW(Rela)) + 3;
    }
    return table ? add_bytes(hash, table, count * sizeof(void *)) : hash;
}

static int add_object(struct dl_phdr_info *object, size_t size, void *argument)
{
    struct state *state = argument;

    (void)size;
    for (const ElfW(Phdr) *part = object->dlpi_phdr; part < object->dlpi_phdr + object->dlpi_phnum;
         part++) {
        const char *start = (const char *)(object->dlpi_addr + part->p_vaddr);

        if ((part->p_type == PT_LOAD && part->p_flags & PF_X) || part->p_type == PT_GNU_RELRO)
            state->code = add_bytes(state->code, start, part->p_memsz);
        else if (part->p_type == PT_DYNAMIC)
            state->code = add_calls(state->code, (const ElfW(Dyn) *)start);
    }
    return --state->objects == 0;
}

static struct state look(size_t objects)
{
    struct state state = {.objects = objects};
    sigset_t blocked;
    stack_t stack;

    dl_iterate_phdr(add_object, &state);
    state.objects = objects - state.objects;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    sigaltstack(NULL, &stack);
    state.signals = (uintptr_t)stack.ss_sp;
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action = {0};

        sigaction(number, NULL, &action);
        state.signals = state.signals * 31 + (uintptr_t)action.sa_handler +
                        (unsigned)action.sa_flags + (sigismember(&blocked, number) == 1);
    }
    return state;
}

static void compare(const struct state *first, const char *when)
{
    const struct state now = look(first->objects);

    if (now.code != first->code || now.signals != first->signals)
        errx(EXIT_FAILURE, "%s, %s changed", when,
             now.code != first->code ? "code or relocations have" : "signal handling has");
}

int main(int argc, char **argv)
{
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                 .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA};
    pthread_t threads[THREADS];
    ucp_context_h context = NULL;
    ucp_worker_h worker = NULL;
    int status = 0;

    check(argc == 2 && getenv("LD_BIND_NOW"), "a library's path, and LD_BIND_NOW");
    for (int i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, allocate, NULL);

    const struct state first = look(SIZE_MAX);
    void *library = dlopen(argv[1], RTLD_NOW | RTLD_GLOBAL);

    check(library, "to load the library");
    compare(&first, "after loading");
    check(FIND(library, ucp_init_version)(UCP_API_MAJOR, UCP_API_MINOR, &params, NULL, &context) ==
                  UCS_OK &&
              FIND(library, ucp_worker_create)(context, &(ucp_worker_params_t){0}, &worker) ==
                  UCS_OK,
          "to start");
    compare(&first, "after start-up");
    FIND(library, ucp_worker_destroy)(worker);
    FIND(library, ucp_cleanup)(context);
    dlclose(library);
    compare(&first, "after clean-up");
    stop = true;
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    if (fork() == 0)
        _exit(0);
    check(wait(&status) > 0 && status == 0, "no fork handler to be left behind");
    return 0;
}
