// A seeded network in simulated time, and hosts on it that send and check numbered messages.
#pragma once

#include "common/test.h"
#include "dgram/node.h"
#include "ucs/type/status.h"

#include <algorithm>
#include <deque>
#include <map>
#include <random>

constexpr uint64_t US = 1000, MS = 1000 * US, SECOND = 1000 * MS;

struct Weather {
    double loss = 0, duplication = 0, reordering = 0;
    uint64_t delay = 10 * US;
    uint64_t packet_time = 120; // At the receiver: 100 Gb/s of full packets.
    uint64_t queue = 100000;    // Packets that wait for one receiver; more are dropped.
    size_t largest = SIZE_MAX;  // Larger packets vanish.
    bool one_machine = false;
};

struct Packet {
    uint32_t from, to;
    Bytes bytes;
};

class Network;

// One end of a link.
struct End {
    Network *network;
    uint32_t host;
    uct_link *link = nullptr;
    uint64_t id; // Decides the messages that it sends; its peer's is id ^ 1.
    size_t largest = 0;
    uint64_t to_send = 0, sent = 0, received = 0, bytes_received = 0, wrong = 0;
    int pending = 0, cancelled = 0, failures = 0, status = UCS_OK;
    std::string reason;
    Bytes landing;

    link_counts counts() const
    {
        return link_count(link);
    }
};

struct Flow {
    End dialler, acceptor;
    int accepts = 0;
};

class Network
{
public:
    struct Host {
        Network *network;
        uint32_t index, instance;
        node *engine;
        bool up = true, refuses = false;
        uint64_t wake_at = UINT64_MAX, busy_until = 0;
        std::vector<End *> ends;
    };

    Network(unsigned count, Weather weather, unsigned seed = 0, uint32_t mtu = 1472)
        : weather(weather), random(test_seed() + seed)
    {
        for (uint32_t i = 0; i < count; i++) {
            hosts.push_back({this, i, i + 1, nullptr, true, false, UINT64_MAX, 0, {}});
            open(hosts.back(), mtu);
        }
    }

    ~Network()
    {
        for (Host &host : hosts)
            shut(host);
    }

    // Like a process that is killed and started again at the same address.
    void restart(uint32_t index, uint32_t new_mtu)
    {
        shut(hosts[index]);
        hosts[index].instance += 1000;
        open(hosts[index], new_mtu);
    }

    Flow &dial(uint32_t from, const std::vector<uint32_t> &paths, uint32_t instance)
    {
        Flow &flow = flows.emplace_back();
        flow.dialler.network = flow.acceptor.network = this;
        flow.dialler.host = from;
        flow.dialler.id = 2 * (flows.size() - 1);
        flow.acceptor.id = flow.dialler.id + 1;
        flow.dialler.link = node_dial(hosts[from].engine, paths.data(), paths.size(), instance,
                                      flows.size() - 1, &flow.dialler, now);
        link_age(flow.dialler.link, age);
        hosts[from].ends.push_back(&flow.dialler);
        return flow;
    }

    // Each end will send that many messages, of up to `largest` bytes.
    Flow &connect(uint32_t from, uint32_t to, uint64_t forth, uint64_t back, size_t largest)
    {
        Flow &flow = dial(from, {to}, hosts[to].instance);
        flow.dialler.to_send = forth;
        flow.acceptor.to_send = back;
        flow.dialler.largest = flow.acceptor.largest = largest;
        return flow;
    }

    void close(End &end)
    {
        link_close(end.link, now);
        end.link = nullptr;
    }

    void inject(const Packet &packet)
    {
        node_input(hosts[packet.to].engine, packet.from, packet.bytes.data(), packet.bytes.size(),
                   now);
    }

    // Returns whether it came true in time.
    bool run_until(const std::function<bool()> &done, uint64_t duration)
    {
        const uint64_t end = now + duration;
        for (Host &host : hosts)
            serve(host);
        while (!done() && !events.empty() && events.begin()->first <= end) {
            const auto event = events.extract(events.begin());
            Host &host = hosts[event.mapped().to];
            now = event.key();
            if (!event.mapped().bytes.empty() && host.up)
                inject(event.mapped());
            else if (host.wake_at == now)
                host.wake_at = UINT64_MAX;
            else
                continue;
            serve(host);
        }
        now = done() ? now : end;
        return done();
    }

    void run_for(uint64_t duration)
    {
        run_until([] { return false; }, duration);
    }

    // Everything arrives, once, intact and in order, is acknowledged, and no link fails.
    testing::AssertionResult delivers(uint64_t duration = 20 * SECOND)
    {
        size_t next = 0;
        const bool done = run_until(
            [&] {
                while (next < flows.size() && finished(flows[next].dialler, flows[next].acceptor) &&
                       finished(flows[next].acceptor, flows[next].dialler))
                    next++;
                return next == flows.size();
            },
            duration);
        if (!done)
            return testing::AssertionFailure()
                   << "flow " << next << " stopped after " << flows[next].acceptor.received
                   << " and " << flows[next].dialler.received << " messages "
                   << flows[next].dialler.reason;
        for (const Flow &flow : flows)
            for (const End *end : {&flow.dialler, &flow.acceptor})
                if (end->wrong || end->failures || end->cancelled || flow.accepts != 1)
                    return testing::AssertionFailure() << end->wrong << " wrong, " << flow.accepts
                                                       << " accepts " << end->reason;
        return testing::AssertionSuccess();
    }

    uint64_t retransmissions() const
    {
        uint64_t sum = 0;
        for (const Flow &flow : flows)
            sum += flow.dialler.counts().retransmissions + flow.acceptor.counts().retransmissions;
        return sum;
    }

    node_counts counts(uint32_t host) const
    {
        return node_count(hosts[host].engine);
    }

    Weather weather;
    uint64_t now = SECOND, age = 0;
    uint64_t packets = 0, dropped = 0, data_packets = 0, data_dropped = 0;
    std::function<bool(const Packet &)> filter; // Sees every packet, and may drop it.
    std::deque<Host> hosts;
    std::deque<Flow> flows;

    static constexpr size_t SERIAL_AT = 8, OFFSET_AT = 16, ACK_AT = 20, KIND_AT = 30;
    static constexpr size_t MAX_MESSAGE = 64 * KiB;
    static constexpr uint8_t DATA = 1, CLOSE = 3, CONFIRM = 6, REFUSE = 7;

private:
    struct Message {
        const uint8_t *data;
        size_t length;
        unsigned type;
        bool lent;
    };

    static Message message(const End &from, uint64_t id, uint64_t index)
    {
        static const Bytes source = pattern(2 * MiB, 7);
        uint64_t hash = (id << 32 | index) * 0x9e3779b97f4a7c15;
        hash = (hash ^ hash >> 29) * 0xbf58476d1ce4e5b9;
        hash ^= hash >> 32;
        // Some are tiny, so that packets carry several and records straddle them.
        const size_t length = (hash >> 8) % (hash % 4 ? from.largest + 1 : 24);
        return {&source[(hash >> 40) % MiB], length, unsigned(index % 32),
                length > MAX_MESSAGE || hash % 7 == 0};
    }

    static bool finished(const End &from, const End &to)
    {
        return from.link && to.received == from.to_send && !from.pending && !from.counts().unacked;
    }

    static void pump(End &end)
    {
        for (; end.link && end.sent < end.to_send; end.sent++) {
            const Message m = message(end, end.id, end.sent);
            if (!(m.lent ? link_lend : link_send)(end.link, m.type, end.sent, m.data, m.length))
                return;
            end.pending += m.lent;
            if (end.sent % 50 == 49)
                end.pending += link_flush(end.link);
        }
    }

    void serve(Host &host)
    {
        if (!host.up)
            return;
        for (End *end : host.ends)
            pump(*end);
        const uint64_t next = std::max(node_run(host.engine, now), now + 1);
        if (next < host.wake_at) {
            host.wake_at = next;
            events.emplace(next, Packet{0, host.index, {}});
        }
    }

    bool chance(double probability)
    {
        return probability > 0 && std::uniform_real_distribution<>()(random) < probability;
    }

    void carry(Packet packet)
    {
        Host &target = hosts[packet.to];
        const uint64_t arrival = now + weather.delay, start = std::max(arrival, target.busy_until);
        const bool data = packet.bytes[KIND_AT] == DATA;
        packets++;
        data_packets += data;
        if ((filter && !filter(packet)) || chance(weather.loss) ||
            packet.bytes.size() > weather.largest ||
            start - arrival > weather.queue * weather.packet_time) {
            dropped++;
            data_dropped += data;
            return;
        }
        target.busy_until = start + weather.packet_time;
        if (chance(weather.duplication))
            events.emplace(target.busy_until + random() % (100 * weather.delay), packet);
        events.emplace(target.busy_until +
                           (chance(weather.reordering) ? random() % weather.delay : 0),
                       std::move(packet));
    }

    void open(Host &host, uint32_t host_mtu)
    {
        static const node_calls calls = {
            [](void *context, uint32_t to, const void *packet, size_t length) {
                const Host &from = *static_cast<Host *>(context);
                const auto *bytes = static_cast<const uint8_t *>(packet);
                if (from.up)
                    from.network->carry({from.index, to, Bytes(bytes, bytes + length)});
            },
            [](void *context, uct_link *link, uint64_t hello) -> void * {
                Host &at = *static_cast<Host *>(context);
                Flow &flow = at.network->flows.at(hello);
                if (at.refuses)
                    return nullptr;
                flow.accepts++;
                flow.acceptor.link = link;
                flow.acceptor.host = at.index;
                link_age(link, at.network->age);
                at.ends.push_back(&flow.acceptor);
                return &flow.acceptor;
            },
            [](void *owner, unsigned type, uint64_t word, const void *data, size_t length) {
                End &end = *static_cast<End *>(owner);
                const Message m = message(end, end.id ^ 1, end.received);
                end.wrong += word != end.received++ || type != m.type || length != m.length ||
                             memcmp(data, m.data, length) != 0 || uintptr_t(data) % 8 != 0 ||
                             m.lent != (data == end.landing.data()) || end.failures;
                end.bytes_received += length;
                pump(end);
            },
            [](void *owner, size_t length) -> void * {
                return (static_cast<End *>(owner)->landing = Bytes(std::max<size_t>(length, 1)))
                    .data();
            },
            [](void *owner, int status) {
                static_cast<End *>(owner)->pending--;
                static_cast<End *>(owner)->cancelled += status != UCS_OK;
            },
            [](void *owner, int status, const char *reason) {
                End &end = *static_cast<End *>(owner);
                end.failures++;
                end.status = status;
                end.reason = reason;
            },
            nullptr};
        static const node_calls local_calls = [] {
            node_calls local = calls;
            local.exists = [](void *context, uint32_t instance) {
                const auto &all = static_cast<Host *>(context)->network->hosts;
                return std::any_of(all.begin(), all.end(), [&](const Host &each) {
                    return each.up && each.instance == instance;
                });
            };
            return local;
        }();
        host.engine = node_open(weather.one_machine ? &local_calls : &calls, &host, host.instance,
                                host_mtu, 4 * MiB);
        host.up = true;
    }

    void shut(Host &host)
    {
        host.up = false;
        for (End *end : host.ends)
            if (end->link)
                close(*end);
        host.ends.clear();
        node_close(host.engine);
    }

    std::mt19937_64 random;
    std::multimap<uint64_t, Packet> events; // An empty packet is a timer.
};
