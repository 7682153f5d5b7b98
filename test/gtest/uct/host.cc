#include "uct/host.h"

#include <algorithm>
#include <poll.h>
#include <unistd.h>

static thread_local std::vector<Host *> hosts;

Message numbered(uint64_t n, size_t size)
{
    return {unsigned(n % UCT_TYPES), n * 0x9e3779b97f4a7c15, pattern(size, n)};
}

Bytes test_hello()
{
    return pattern(UCT_HELLO_SIZE, 77);
}

Address address_from(const Channel &channel)
{
    Address address;
    memcpy(&address, slice(channel.listen(), 0, sizeof(address)).data(), sizeof(address));
    return address;
}

static End &called_about(uct_link *link)
{
    End &end = *static_cast<End *>(link->owner);
    EXPECT_TRUE(end.host->may_call) << "an upcall outside a poll";
    EXPECT_EQ(UCS_OK, end.failure) << "an upcall after the link failed";
    EXPECT_EQ(link, end.link) << "an upcall after disconnect";
    return end;
}

static void on_message(uct_link *link, unsigned type, uint64_t word, const void *data, size_t size)
{
    End &end = called_about(link);
    const auto *bytes = static_cast<const uint8_t *>(data);
    Message message = {type, word, Bytes(bytes, bytes + size)};
    EXPECT_EQ(0U, uintptr_t(data) % 8);
    if (end.on_message)
        end.on_message(message);
    else
        end.inbox.push_back(std::move(message));
}

static void *on_place(uct_link *link, unsigned, uint64_t, size_t size)
{
    End &end = called_about(link);
    if (end.refuses_to_place)
        return nullptr;
    end.placed = Bytes(std::max<size_t>(size, 1));
    return end.placed.data();
}

static ucs_status_t on_hello(uct_link *link, const uint8_t hello[UCT_HELLO_SIZE])
{
    Host &host = *static_cast<Host *>(link->iface->host);
    EXPECT_TRUE(host.may_call);
    if (host.verdict != UCS_OK)
        return host.verdict;
    End &end = host.ends.emplace_back();
    end.host = &host;
    end.link = link;
    end.hello.assign(hello, hello + UCT_HELLO_SIZE);
    link->owner = &end;
    host.accepted.push_back(&end);
    if (host.on_accept)
        host.on_accept(end);
    return UCS_OK;
}

static void on_failure(uct_link *link, ucs_status_t status, const char *reason)
{
    End &end = called_about(link);
    EXPECT_LT(status, UCS_OK);
    end.failure = status;
    end.reason = reason;
}

Completion::Completion(Host &owner) : uct_completion(), host(&owner)
{
    done = [](uct_completion *base, ucs_status_t result) {
        auto *self = static_cast<Completion *>(base);
        EXPECT_TRUE(self->host->may_call) << "a completion outside a poll";
        EXPECT_EQ(1U, ++self->calls);
        self->status = result;
        self->buffer = Bytes();
    };
}

static uct_device *choose(ucs_list *devices, const std::string &transport)
{
    uct_device *fallback = nullptr;
    for (ucs_list *node = devices->next; node != devices; node = node->next) {
        uct_device *device = ucs_container_of(node, uct_device, list);
        if (transport == uct_transport_names[device->transport->id])
            return device;
        if (fallback == nullptr && device->transport->send != nullptr)
            fallback = device;
    }
    require(fallback != nullptr, "a device");
    return fallback;
}

Host::Host(const std::string &transport) : uct_host(), settings(), events(), light(), devices()
{
    static const std::vector<uct_handler *> table(UCT_TYPES, ::on_message);
    take_next_device();
    ucs_list_init(&devices);
    require(ucs_config_read(&settings, nullptr, nullptr) == UCS_OK, "the settings");
    require(uct_devices_find(&settings, 2, nullptr, &devices) == UCS_OK, "the devices");
    require(ucs_poller_open(&events) == UCS_OK, "a poller");
    handlers = table.data();
    config = &settings;
    poller = &events;
    uid = ucs_random();
    ucs_beacon_light(beacon = &light, uid, config, poller);
    may_sleep = true;
    wake_types = ~0U;
    accept = on_hello;
    ready = [](uct_link *link) { EXPECT_TRUE(called_about(link).link->ready); };
    failed = on_failure;
    place = on_place;
    poll_soon = [](uct_host *host) { static_cast<Host *>(host)->promised = true; };
    uct_device *device = choose(&devices, transport);
    require(device->transport->open(device, this, &iface) == UCS_OK, "an iface");
    hosts.push_back(this);
}

Host::~Host()
{
    hosts.erase(std::find(hosts.begin(), hosts.end(), this));
    for (End &end : ends)
        end.disconnect();
    for (const Completion &each : completions)
        EXPECT_EQ(1U, each.calls) << "an operation outlived its link";
    iface->transport->close(iface);
    uct_devices_release(&devices);
    ucs_beacon_release(beacon);
    ucs_poller_close(&events);
}

Address Host::address() const
{
    Address address = {uid, iface->address_length, {}};
    memcpy(address.bytes, iface->address, iface->address_length);
    return address;
}

End &Host::dial(const Address &address)
{
    End &end = ends.emplace_back();
    uct_dial request = {address.bytes, address.length, address.uid, {}, &end, nullptr};
    char reason[UCT_REASON_MAX] = "";
    memcpy(request.hello, test_hello().data(), UCT_HELLO_SIZE);
    end.host = this;
    require(iface->transport->reaches(iface, address.bytes, address.length), "a reachable peer");
    end.failure = iface->transport->connect(iface, &request, &end.link, reason);
    if (end.failure != UCS_OK) {
        end.link = nullptr;
        end.reason = reason;
    }
    return end;
}

End &Host::connect(const Address &address)
{
    End &end = dial(address);
    run_until([&] { return end.failure != UCS_OK || end.link->ready; }, "the link to be ready");
    require(end.failure == UCS_OK, "a link: " + end.reason);
    return end;
}

End &Host::next_accepted()
{
    run_until([this] { return !accepted.empty(); }, "a peer to dial");
    End &end = *accepted.front();
    accepted.pop_front();
    return end;
}

unsigned Host::progress()
{
    promised = false;
    may_call = true;
    unsigned count = polls++ % 16 == 0 ? ucs_poller_poll(poller) : 0;
    count += iface->active ? iface->transport->poll(iface) : 0;
    may_call = false;
    return count;
}

bool Host::arm()
{
    polls = 0;
    return iface->transport->arm(iface);
}

void Host::shorten_peer_timeout(uint64_t milliseconds)
{
    settings.peer_timeout = milliseconds * UCS_MILLISECOND;
}

Completion &Host::completion()
{
    return completions.emplace_back(*this);
}

void run_until(const std::function<bool()> &done, const char *what)
{
    spin_until(
        [&] {
            if (done())
                return true;
            for (Host *host : hosts)
                host->progress();
            return false;
        },
        what);
}

unsigned sleep_until(const std::function<bool()> &done, const char *what)
{
    const double deadline = seconds_now() + DEADLINE_SECONDS;
    std::vector<pollfd> events(hosts.size());
    std::vector<bool> busy(hosts.size());
    unsigned wakeups = 0;
    for (; !done(); wakeups++) {
        for (size_t i = 0; i < hosts.size(); i++) {
            events[i] = {hosts[i]->poller->fd, POLLIN, 0};
            busy[i] = !hosts[i]->arm();
        }
        bool any = std::count(busy.begin(), busy.end(), true) != 0;
        any |= poll(events.data(), events.size(), any ? 0 : DEADLINE_SECONDS * 1000) != 0;
        require(any && seconds_now() < deadline, std::string("a wake-up for ") + what);
        for (size_t i = 0; i < hosts.size(); i++)
            if (busy[i] || events[i].revents != 0)
                hosts[i]->progress();
    }
    return wakeups;
}

unsigned wakeups_in(double seconds)
{
    ucs_timer alarm;
    require(ucs_timer_open(&alarm, hosts[0]->poller, [](ucs_timer *) {}) == UCS_OK, "a timer");
    ucs_timer_start(&alarm, ucs_now() + uint64_t(seconds * 1e9));
    unsigned wakeups = sleep_until([&] { return alarm.deadline == 0; }, "the timer");
    ucs_poller_drop(hosts[0]->poller, &alarm.watch);
    return wakeups;
}

bool End::try_send(const Message &message, Method method)
{
    const uct_transport &transport = *link->transport;
    const size_t size = message.data.size();
    if (method == LEND && transport.send_zc != nullptr) {
        Completion &done = host->completion();
        done.buffer = message.data;
        if (transport.send_zc(link, message.type, message.word, done.buffer.data(), size, &done))
            return true;
        host->completions.pop_back();
        return false;
    }
    if (method != RESERVE)
        return transport.send(link, message.type, message.word, message.data.data(), size);
    void *room = transport.reserve(link, std::min(size + size % 3 * 50, link->max_message));
    if (room == nullptr)
        return false;
    EXPECT_EQ(0U, uintptr_t(room) % 8);
    std::copy(message.data.begin(), message.data.end(), static_cast<uint8_t *>(room));
    transport.commit(link, message.type, message.word, size);
    return true;
}

void End::send(const Message &message, Method method)
{
    run_until([&] { return failure != UCS_OK || try_send(message, method); }, "room to send");
    require(failure == UCS_OK, "a live link: " + reason);
}

void End::expect(const Message &message)
{
    run_until([this] { return !inbox.empty() || failure != UCS_OK; }, "a message");
    require(!inbox.empty(), "a message before the failure: " + reason);
    require(inbox.front().word == message.word, "the messages in order");
    EXPECT_EQ(message.type, inbox.front().type);
    EXPECT_TRUE(same(message.data, inbox.front().data));
    inbox.pop_front();
}

void End::flush()
{
    if (link->transport->flush == nullptr)
        return;
    Completion done(*host);
    ucs_status_t status = UCS_OK;
    run_until([&] { return (status = link->transport->flush(link, &done)) != UCS_ERR_NO_RESOURCE; },
              "room to flush");
    if (status == UCS_INPROGRESS) {
        try {
            run_until([&] { return done.calls != 0; }, "the flush");
        } catch (...) {
            disconnect();
            throw;
        }
        status = done.status;
    }
    EXPECT_EQ(UCS_OK, status);
}

size_t End::fill(size_t size)
{
    size_t count = 0;
    for (unsigned refusals = 0; refusals < 50; refusals++) {
        for (; try_send(numbered(count, size)); refusals = 0)
            require(++count * (size + 16) < 256 * MiB, "back-pressure");
        host->progress();
    }
    return count;
}

void End::disconnect(ucs_status_t status)
{
    if (link == nullptr)
        return;
    uct_link *ending = link;
    link = nullptr;
    host->may_call = true;
    ending->transport->disconnect(ending, status);
    host->may_call = false;
}
