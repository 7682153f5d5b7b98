#include "common/test.h"

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <dirent.h>
#include <poll.h>
#include <random>
#include <sstream>
#include <stdexcept>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

// Copying from a table is fast even unoptimised. Its prime length matches no fragment size.
void fill_pattern(void *buffer, size_t size, uint64_t seed)
{
    static const Bytes noise = [] {
        Bytes bytes(65537);
        std::generate(bytes.begin(), bytes.end(), std::mt19937(test_seed()));
        return bytes;
    }();
    size_t from = seed * 7919 % noise.size();
    for (size_t done = 0; done < size; from = 0) {
        size_t piece = std::min(size - done, noise.size() - from);
        memcpy(static_cast<uint8_t *>(buffer) + done, &noise[from], piece);
        done += piece;
    }
}

Bytes pattern(size_t size, uint64_t seed)
{
    Bytes bytes(size);
    fill_pattern(bytes.data(), size, seed);
    return bytes;
}

Bytes blank(size_t size)
{
    Bytes bytes(size, 0xee);
    return bytes;
}

Bytes slice(const Bytes &bytes, size_t offset, size_t size)
{
    require(offset + size <= bytes.size(), "a slice within the buffer");
    return {bytes.data() + offset, bytes.data() + offset + size};
}

AssertionResult holds(const void *memory, const Bytes &expected)
{
    if (expected.empty() || memcmp(memory, expected.data(), expected.size()) == 0)
        return AssertionSuccess();
    const auto *actual = static_cast<const uint8_t *>(memory);
    auto [want, got] = std::mismatch(expected.begin(), expected.end() - 1, actual);
    return AssertionFailure() << "byte " << got - actual << " of " << expected.size() << " is "
                              << int(*got) << ", not " << int(*want);
}

AssertionResult same(const Bytes &expected, const Bytes &actual)
{
    if (expected.size() != actual.size())
        return AssertionFailure() << actual.size() << " bytes, not " << expected.size();
    return holds(actual.data(), expected);
}

std::vector<size_t> sizes_up_to(size_t limit)
{
    std::vector<size_t> sizes = {0, 1, 2};
    for (size_t power = 4; power <= limit; power *= 2)
        sizes.insert(sizes.end(), {power - 1, power, power + 1});
    return sizes;
}

unsigned test_seed()
{
    return GTEST_FLAG_GET(random_seed) + 1;
}

double seconds_now()
{
    timespec now{};
    clock_gettime(CLOCK_MONOTONIC, &now);
    return double(now.tv_sec) + double(now.tv_nsec) * 1e-9;
}

void require(bool condition, const std::string &what)
{
    if (!condition)
        throw std::runtime_error("cannot go on without " + what);
}

void spin_until(const std::function<bool()> &done, const char *what)
{
    double start = seconds_now();
    for (unsigned turn = 1; !done(); turn++) {
        if (turn % 256 != 0)
            continue;
        if (seconds_now() - start > DEADLINE_SECONDS)
            throw std::runtime_error(std::string("timed out waiting for ") + what);
        // On a crowded machine a yield would give away a whole time slice.
        usleep(20);
    }
}

ScopedEnv::ScopedEnv(const std::string &settings)
{
    std::istringstream words(settings);
    for (std::string word; words >> word;) {
        size_t equals = word.find('=');
        set(word.substr(0, equals), word.substr(equals + 1).c_str());
    }
}

ScopedEnv::~ScopedEnv()
{
    for (; !undo.empty(); undo.pop_back())
        undo.back()();
}

void ScopedEnv::set(const std::string &name, const char *value)
{
    if (const char *old = getenv(name.c_str()))
        undo.emplace_back([name, old = std::string(old)] { setenv(name.c_str(), old.c_str(), 1); });
    else
        undo.emplace_back([name] { unsetenv(name.c_str()); });
    if (value != nullptr)
        setenv(name.c_str(), value, 1);
    else
        unsetenv(name.c_str());
}

std::string stderr_of(const std::function<void()> &action)
{
    testing::internal::CaptureStderr();
    try {
        action();
    } catch (...) {
        std::cerr << testing::internal::GetCapturedStderr();
        throw;
    }
    return testing::internal::GetCapturedStderr();
}

std::string printed_by(const std::function<void(FILE *)> &action)
{
    char *text = nullptr;
    size_t size = 0;
    FILE *stream = open_memstream(&text, &size);
    action(stream);
    require(fclose(stream) == 0, "the printed text");
    std::string result(text, size);
    free(text);
    return result;
}

AssertionResult one_line(const std::string &log, const std::string &word)
{
    if (log.rfind("weft: ", 0) == 0 && log.find('\n') == log.size() - 1 &&
        log.find(word) != std::string::npos)
        return AssertionSuccess();
    return AssertionFailure() << "wanted one line with '" << word << "', got: '" << log << "'";
}

size_t open_descriptors()
{
    size_t count = 0;
    DIR *directory = opendir("/proc/self/fd");
    require(directory != nullptr, "/proc/self/fd");
    while (readdir(directory) != nullptr)
        count++;
    closedir(directory);
    return count;
}

// A leading byte tells an empty message from the end of the stream.
void Channel::tell(const Bytes &message) const
{
    Bytes packet(message.size() + 1);
    std::copy(message.begin(), message.end(), packet.begin() + 1);
    require(send(fd, packet.data(), packet.size(), MSG_NOSIGNAL) > 0, "the other process");
}

bool Channel::has_message() const
{
    pollfd event = {fd, POLLIN, 0};
    return poll(&event, 1, 0) == 1;
}

Bytes Channel::listen() const
{
    Bytes packet(8 * KiB);
    ssize_t size = TEMP_FAILURE_RETRY(recv(fd, packet.data(), packet.size(), 0));
    require(size > 0, "a word from the other process");
    return slice(packet, 1, size - 1);
}

[[noreturn]] static void run_child(const std::function<void(const Channel &)> &body, int fd)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
        body(Channel{fd});
    } catch (const std::exception &error) {
        ADD_FAILURE() << "in the child: " << error.what();
    }
    _exit(fflush(nullptr) != 0 || testing::Test::HasFailure());
}

Child::Child(const std::function<void(const Channel &)> &body)
{
    int ends[2];
    require(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0, "a socket pair");
    // The child waits longer, so that the parent is the one to report what it was waiting for.
    for (int side : {0, 1}) {
        timeval limit = {time_t(DEADLINE_SECONDS) * (side + 1), 0};
        setsockopt(ends[side], SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit));
    }
    require(fflush(nullptr) == 0, "flushed output");
    pid = fork();
    require(pid >= 0, "a child process");
    close(ends[pid == 0 ? 0 : 1]);
    if (pid == 0)
        run_child(body, ends[1]);
    fd = ends[0];
}

Child::~Child()
{
    kill();
    close(fd);
}

void Child::kill()
{
    if (ended)
        return;
    ::kill(pid, SIGKILL);
    TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
    ended = true;
}

void Child::pause() const
{
    siginfo_t info;
    ::kill(pid, SIGSTOP);
    waitid(P_PID, pid, &info, WSTOPPED | WEXITED | WNOWAIT);
}

void Child::resume() const
{
    ::kill(pid, SIGCONT);
}

bool Child::has_ended()
{
    ended = ended || waitpid(pid, &status, WNOHANG) == pid;
    return ended;
}

bool Child::succeeded()
{
    spin_until([this] { return has_ended(); }, "the child to end");
    return WIFEXITED(status) && WEXITSTATUS(status) == 0;
}
