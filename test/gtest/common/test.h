// What every googletest program here shares: data, deadlines, settings and child processes.
// Helpers throw when they cannot go on, which fails the test that called them.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <sys/types.h>
#include <vector>

using Bytes = std::vector<uint8_t>;

constexpr size_t KiB = 1024, MiB = 1024 * KiB;

// Long enough for valgrind on a crowded machine: only a hang reaches it.
constexpr int DEADLINE_SECONDS = 30;

// Data in which a lost, repeated or misplaced piece shows. Each seed gives different data.
void fill_pattern(void *buffer, size_t size, uint64_t seed);
Bytes pattern(size_t size, uint64_t seed);
// A buffer that nothing has written to yet.
Bytes blank(size_t size);
Bytes slice(const Bytes &bytes, size_t offset, size_t size);

// For EXPECT_TRUE; a failure names the first difference.
testing::AssertionResult same(const Bytes &expected, const Bytes &actual);
testing::AssertionResult holds(const void *memory, const Bytes &expected);

// Zero, and each power of two up to the limit with its two neighbours.
std::vector<size_t> sizes_up_to(size_t limit);

// A structure as callers leave it on their stack, before they set the fields they mask.
template <typename T> T garbage()
{
    T value;
    memset(&value, 0xa5, sizeof(value));
    return value;
}

// The same on every run, unless --gtest_random_seed says otherwise.
unsigned test_seed();

double seconds_now();
void require(bool condition, const std::string &what);

// Calls the predicate until it is true, sharing the processor meanwhile. Throws at the deadline.
void spin_until(const std::function<bool()> &done, const char *what);

// Sets environment variables and restores them on destruction.
class ScopedEnv
{
public:
    ScopedEnv() = default;
    // Takes "NAME=value NAME=value".
    explicit ScopedEnv(const std::string &settings);
    ScopedEnv(const ScopedEnv &) = delete;
    ~ScopedEnv();
    // A null value removes the variable.
    void set(const std::string &name, const char *value);

private:
    std::vector<std::function<void()>> undo;
};

std::string stderr_of(const std::function<void()> &action);
std::string printed_by(const std::function<void(FILE *)> &action);
// The log is a single line that starts with "weft: " and contains the word.
testing::AssertionResult one_line(const std::string &log, const std::string &word = "");

size_t open_descriptors();

// One end of a side channel between a test and its child. It carries whole messages.
class Channel
{
public:
    void tell(const Bytes &message = {}) const;
    bool has_message() const;
    // Sleeps until the other side tells something.
    Bytes listen() const;

    int fd = -1;
};

// Runs a function in a forked process, which never outlives this object.
class Child : public Channel
{
public:
    explicit Child(const std::function<void(const Channel &parent)> &body);
    Child(const Child &) = delete;
    ~Child();
    // These return once the signal has taken effect.
    void kill();
    void pause() const;
    void resume() const;
    bool has_ended();
    // Waits for the end. True if the function returned and none of its expectations failed.
    bool succeeded();

    pid_t pid;

private:
    bool ended = false;
    int status = 0;
};
