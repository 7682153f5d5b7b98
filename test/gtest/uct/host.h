// A small host for transports. It records what they tell it, and checks the rules of uct.h.
#pragma once

#include "common/transports.h"
#include "uct/internal.h"

#include <deque>
#include <list>

struct Message {
    unsigned type;
    uint64_t word;
    Bytes data;
};

// Message number `n` of a test's stream.
Message numbered(uint64_t n, size_t size);

struct Address {
    uint64_t uid;
    size_t length;
    uint8_t bytes[UCT_ADDRESS_MAX];
};

class Host;

// The host's side of a link.
struct End {
    enum Method {
        COPY,
        RESERVE,
        LEND // send_zc where there is one
    };

    bool try_send(const Message &message, Method method = COPY);
    // These let every host of this thread work while they wait.
    void send(const Message &message, Method method = COPY);
    void expect(const Message &message);
    void flush();
    // Sends numbered messages while the peer rests, until the link stays full. Returns how many.
    size_t fill(size_t size);
    void disconnect(ucs_status_t status = UCS_ERR_CANCELED);

    Host *host = nullptr;
    uct_link *link = nullptr;
    Bytes hello;
    std::deque<Message> inbox;
    std::function<void(const Message &)> on_message; // Instead of the inbox.
    Bytes placed;
    bool refuses_to_place = false;
    ucs_status_t failure = UCS_OK;
    std::string reason;
};

struct Completion : uct_completion {
    explicit Completion(Host &host);

    Host *host;
    Bytes buffer; // Freed on completion, so that a sanitizer sees any later use.
    unsigned calls = 0;
    ucs_status_t status = UCS_INPROGRESS;
};

class Host : public uct_host
{
public:
    // Opens the named transport, or else the first that carries messages, by the environment.
    explicit Host(const std::string &transport = "");
    Host(const Host &) = delete;
    ~Host();

    Address address() const;
    End &dial(const Address &address);
    // These wait until the link is ready.
    End &connect(const Address &address);
    End &next_accepted();

    unsigned progress();
    bool arm();
    Completion &completion();
    // For links that exist. A short timeout from the start would race with their handshakes.
    void shorten_peer_timeout(uint64_t milliseconds);

    uct_iface *iface = nullptr;
    ucs_status_t verdict = UCS_OK; // For those who dial.
    std::function<void(End &)> on_accept;
    bool may_call = false; // Whether upcalls are allowed now.
    bool promised = false; // A poll has been asked for.
    std::list<End> ends;
    std::deque<End *> accepted;
    std::list<Completion> completions;

private:
    ucs_config settings;
    ucs_poller events;
    ucs_beacon light;
    ucs_list devices;
    unsigned polls = 0;
};

// Polls every host of this thread.
void run_until(const std::function<bool()> &done, const char *what);
// Polls a host only when its arm or its descriptor says so. Returns the number of wake-ups.
unsigned sleep_until(const std::function<bool()> &done, const char *what);

// Sleeps like that for a while.
unsigned wakeups_in(double seconds);

// The hello that Host::dial presents.
Bytes test_hello();

template <typename T> Bytes bytes_of(const T &value)
{
    const auto *bytes = reinterpret_cast<const uint8_t *>(&value);
    return {bytes, bytes + sizeof(T)};
}

Address address_from(const Channel &channel);
