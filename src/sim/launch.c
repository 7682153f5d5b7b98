/* Three generations: `weft sim` itself, the engine, and the command.
 *
 * As the ancestor of every program, the engine may reach their memory without privileges. It has a
 * session of its own, so it survives a kill of the job and cleans up; if it is killed itself, its
 * parent does. If both are killed at once, the command dies too, and the next run removes the
 * files. */
#include "sim/sim.h"

#include <dirent.h>
#include <error.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <ftw.h>
#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

enum {
    PARENT_DIED = SIGPWR,
    /* What a socket's address leaves for the directory. */
    MAX_DIRECTORY = sizeof(((struct sockaddr_un *)0)->sun_path) - sizeof(SIM_DEVICE_PREFIX "0")
};

struct sim_options sim_options;

static char *directory; /* in memory that all three share */
static sigset_t handled_signals, original_signals;
static pid_t command_pid;
static int exit_status = -1;

bool process_status(pid_t pid, char *state, pid_t *parent)
{
    char path[32], line[256] = "";

    snprintf(path, sizeof(path), "/proc/%d/stat", pid);

    FILE *file = fopen(path, "re");

    if (!file)
        return false;

    const char *name_end = fread(line, 1, sizeof(line) - 1, file) ? strrchr(line, ')') : NULL;

    fclose(file);
    if (!name_end)
        return false;
    *state = name_end[2];
    *parent = (pid_t)strtol(name_end + 3, NULL, 10);
    return true;
}

/* Orphans become our children, so each round reaches one more generation. */
static void kill_descendants(void)
{
    pid_t reaped;

    while ((reaped = waitpid(-1, NULL, WNOHANG)) >= 0) {
        DIR *processes = reaped ? NULL : opendir("/proc");

        if (!processes)
            continue;
        for (const struct dirent *entry; (entry = readdir(processes));) {
            pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10), parent;
            char state;

            if (pid > 0 && process_status(pid, &state, &parent) && parent == getpid())
                kill(pid, SIGKILL);
        }
        closedir(processes);
        usleep(1000);
    }
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    remove(path);
    return 0;
}

static void remove_tree(const char *path)
{
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

static void clean_up(void)
{
    kill_descendants();
    if (*directory)
        remove_tree(directory);
    *directory = '\0';
}

static int shell_status(int status)
{
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static void set_variable(const char *name, const char *first, const char *second)
{
    char *value;

    if (asprintf(&value, "%s%s", first, second) < 0 || setenv(name, value, 1) != 0)
        error(SIM_EXIT_FAILURE, errno, "cannot set %s", name);
    free(value);
}

/* Runs in the command's process, once the engine says that the fabric is there. */
static void join_fabric(int engine)
{
    char ready;

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (read(engine, &ready, 1) != 1)
        _exit(SIM_EXIT_FAILURE);
    set_variable(WEFT_SIM_VARIABLE, directory, "");
    set_variable("SYSFS_PATH", directory, "/sys");
    /* Or a sanitized program refuses to start behind a preloaded library. */
    set_variable("ASAN_OPTIONS", "verify_asan_link_order=0:", getenv("ASAN_OPTIONS") ?: "");
    if (sim_options.memlock != NEVER)
        setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){sim_options.memlock, sim_options.memlock});
    sigprocmask(SIG_SETMASK, &original_signals, NULL);

    int calls = unmap_filter_install();

    if (calls < 0)
        error(0, errno, "cannot watch for unmapped registrations: no seccomp listener");
    sim_send(engine, &ready, 1, calls);
}

/* An engine keeps its directory locked, and then leaves this file there. It names the host, since a
 * network filesystem does not share such locks. */
static const char *lock_mark(void)
{
    static char mark[HOST_NAME_MAX + sizeof("locked-on-")] = "locked-on-";

    gethostname(mark + strlen("locked-on-"), HOST_NAME_MAX);
    return mark;
}

static void remove_abandoned(const char *parent)
{
    DIR *entries = opendir(parent);

    if (!entries)
        return;
    for (const struct dirent *entry; (entry = readdir(entries));) {
        if (fnmatch("weft-sim.??????", entry->d_name, 0) != 0)
            continue;

        char path[PATH_MAX];
        struct stat status;

        snprintf(path, sizeof(path), "%s/%s", parent, entry->d_name);

        int fd = open(path, O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);

        if (fd < 0)
            continue;
        if (fstat(fd, &status) == 0 && status.st_uid == geteuid() &&
            faccessat(fd, lock_mark(), F_OK, 0) == 0 && flock(fd, LOCK_EX | LOCK_NB) == 0)
            remove_tree(path);
        close(fd);
    }
    closedir(entries);
}

static void create_directory(void)
{
    const char *parent = getenv("TMPDIR");
    char path[PATH_MAX];

    if (!parent || *parent != '/' || strlen(parent) + sizeof("/weft-sim.XXXXXX") > MAX_DIRECTORY)
        parent = P_tmpdir;
    remove_abandoned(parent);
    snprintf(path, sizeof(path), "%s/weft-sim.XXXXXX", parent);
    if (!mkdtemp(path))
        error(SIM_EXIT_FAILURE, errno, "cannot create a directory in %s", parent);
    memcpy(directory, path, strlen(path) + 1);
    if (chdir(directory) != 0)
        error(SIM_EXIT_FAILURE, errno, "cannot enter %s", directory);
    if (flock(open(".", O_DIRECTORY | O_CLOEXEC), LOCK_EX) == 0)
        mknod(lock_mark(), S_IFREG | 0400, 0);
}

static void engine_signalled(struct watch *watch)
{
    struct signalfd_siginfo info;
    int status;

    if (read(watch->fd, &info, sizeof(info)) != sizeof(info))
        return;
    if (info.ssi_signo == PARENT_DIED)
        exit_status = SIM_EXIT_FAILURE;
    else if (info.ssi_signo != SIGCHLD)
        kill(command_pid, (int)info.ssi_signo);
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
        if (pid == command_pid)
            exit_status = shell_status(status);
}

static int run_engine(pid_t parent, void (*become)(char **), char **command)
{
    static struct watch signals = {.ready = engine_signalled}, calls = {.ready = unmap_notified};
    int ends[2];
    char ready = 0;

    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_PDEATHSIG, PARENT_DIED);
    if (getppid() != parent)
        return SIM_EXIT_FAILURE;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0 ||
        (command_pid = fork()) < 0)
        error(SIM_EXIT_FAILURE, errno, "cannot start %s", command[0]);
    if (command_pid == 0) {
        close(ends[0]);
        join_fabric(ends[1]);
        become(command);
    }
    close(ends[1]);
    setsid();
    signal(SIGPIPE, SIG_IGN);
    prctl(PR_SET_NAME, "weft-sim-engine");
    create_directory();
    server_open();
    signals.fd = signalfd(-1, &handled_signals, SFD_CLOEXEC);
    server_watch(&signals);
    sim_send(ends[0], &ready, 1, -1);
    sim_receive(ends[0], &ready, 1, &calls.fd);
    if (calls.fd >= 0)
        server_watch(&calls);

    while (exit_status < 0)
        server_turn();
    clean_up();

    uint64_t violations = fabric.counters[COUNT_VIOLATIONS];

    if (violations)
        error(0, 0, "%" PRIu64 " violation(s) of the adapter's rules", violations);
    return exit_status == 0 && violations ? SIM_EXIT_VIOLATION : exit_status;
}

int sim_run(void (*become)(char **), char **command)
{
    static const int signals[] = {SIGCHLD, SIGHUP,  SIGINT,  SIGQUIT,
                                  SIGTERM, SIGUSR1, SIGUSR2, PARENT_DIED};
    pid_t self = getpid(), engine = -1;
    int status;

    for (size_t i = 0; i < COUNT_OF(signals); i++)
        sigaddset(&handled_signals, signals[i]);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &handled_signals, &original_signals);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    directory = mmap(NULL, PATH_MAX, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (directory == MAP_FAILED || (engine = fork()) < 0)
        error(SIM_EXIT_FAILURE, errno, "cannot start the engine");
    if (engine == 0)
        _exit(run_engine(self, become, command));
    while (waitpid(engine, &status, WNOHANG) != engine) {
        siginfo_t info;
        int number = sigwaitinfo(&handled_signals, &info);

        /* The terminal's signals reach the command by themselves. */
        if (number > 0 && number != SIGCHLD && info.si_code != SI_KERNEL)
            kill(engine, number);
    }
    clean_up();
    if (WIFSIGNALED(status))
        error(SIM_EXIT_FAILURE, 0, "the engine was killed by signal %d", WTERMSIG(status));
    return WEXITSTATUS(status);
}
