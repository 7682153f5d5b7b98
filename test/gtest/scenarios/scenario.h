// What the scenarios share. docs/faults.md says which situation each one stands for.
#pragma once

#include "ucp/fixture.h"

#include <algorithm>
#include <sys/resource.h>

// Runs in a process of its own, which may then be limited or confined for good.
inline void in_child(const std::function<void()> &body)
{
    EXPECT_TRUE(Child([&](const Channel &) { body(); }).succeeded());
}

inline Endpoint &meet(Node &node, const Channel &other, Errors errors = UNHANDLED)
{
    other.tell(node.address());
    return node.connect(other.listen(), errors);
}

// Both sides wait here, progressing, until the other has come.
inline void barrier(const Channel &other)
{
    other.tell();
    hear(other);
}

inline void swap_messages(Node &node, ucp_ep_h ep, size_t size)
{
    Bytes out = pattern(size, size);
    Op &sent = tag_send(ep, out, size);
    recv_pattern(node, size, size);
    EXPECT_OK(sent.wait());
}

inline void set_limit(int resource, rlim_t value)
{
    rlimit limit;
    getrlimit(resource, &limit);
    limit.rlim_cur = value;
    require(setrlimit(resource, &limit) == 0, "a limit");
}

// Unlike the time of day, this does not depend on what else the machine is doing.
inline double cpu_seconds(clockid_t clock = CLOCK_PROCESS_CPUTIME_ID)
{
    timespec time;
    clock_gettime(clock, &time);
    return double(time.tv_sec) + double(time.tv_nsec) * 1e-9;
}

inline size_t lines_in(const std::string &log)
{
    return std::count(log.begin(), log.end(), '\n');
}

inline bool has_text(const std::string &text, const std::string &part)
{
    return text.find(part) != std::string::npos;
}
