// Sending parts of mapped files with weft_dt_make_file.
#include "ucp/fixture.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
#include <utility>

namespace
{

// Long enough to go in several pieces.
constexpr size_t LONG = 5 * MiB + 3;
constexpr size_t UNMAPPED = 4096 * MiB, SKEW = 4099, SKIPPED = UNMAPPED + SKEW;

// A mapped file with `content` at an odd offset past 4 GiB.
class Part
{
public:
    explicit Part(const Bytes &content) : size(content.size())
    {
        require(pwrite(fd, content.data(), size, SKIPPED) == ssize_t(size) &&
                    ftruncate(fd, off_t(SKIPPED + size)) == 0,
                "a file");
        mapping = mmap(nullptr, SKEW + size, PROT_READ, MAP_SHARED, fd, UNMAPPED);
        require(mapping != MAP_FAILED, "a mapping");
        file = {static_cast<char *>(mapping) + SKEW, SKIPPED, fd};
    }

    Part(const Part &) = delete;

    ~Part()
    {
        munmap(mapping, SKEW + size);
        close(fd);
    }

    Data data() const
    {
        return {&file, size, weft_dt_make_file()};
    }

    const int fd = memfd_create("part", MFD_CLOEXEC);
    weft_dt_file_t file{};

private:
    size_t size;
    void *mapping;
};

class File : public PairTest
{
protected:
    // `send` posts the send, and `receive` brings the message to its argument.
    static void every_size(const std::function<Op &(const Data &)> &send,
                           const std::function<Op &(const Bytes &)> &receive, size_t shortest = 0)
    {
        std::vector<size_t> sizes(std::begin(TYPICAL_SIZES), std::end(TYPICAL_SIZES));
        sizes.push_back(LONG);
        for (size_t size : sizes) {
            if (size < shortest)
                continue;
            SCOPED_TRACE(testing::Message() << size << " bytes");
            Part part(pattern(size, size));
            Bytes in = blank(size);
            Op &sent = send(part.data());
            part.file = garbage<weft_dt_file_t>();
            expect_all_ok({&receive(in), &sent});
            EXPECT_TRUE(same(pattern(size, size), in));
        }
    }

    // Over shm the sender is away, so that it does not copy a share from the mapping.
    ucs_status_t carry(const Part &part, Bytes &in)
    {
        Op &sent = tag_send(*ep, part.data(), 1);
        arrival(*receiver, 1);
        sender->paused = is("shm");
        const ucs_status_t status = tag_recv(*receiver, in, 1).wait();
        sender->paused = false;
        EXPECT_EQ(status == UCS_OK, sent.wait() == UCS_OK);
        return status;
    }

    static bool is(const std::string &transport)
    {
        return GetParam().name == transport;
    }

    static bool takes_file()
    {
        return is("shm") || is("tcp") || is("tcp_ipv6");
    }
};
ON_TRANSPORTS(File);

TEST_P(File, TaggedMessages)
{
    const auto receive = [&](const Bytes &in) -> Op & { return tag_recv(*receiver, in, 1); };
    every_size([&](const Data &out) -> Op & { return tag_send(*ep, out, 1); }, receive);
    every_size([&](const Data &out) -> Op & { return tag_send_sync(*ep, out, 1); }, receive);
}

TEST_P(File, Streams)
{
    every_size([&](const Data &out) -> Op & { return stream_send(*ep, out); },
               [&](const Bytes &in) -> Op & { return stream_recv(back(), in); }, 1);
}

TEST_P(File, ActiveMessages)
{
    void *kept = nullptr;
    const Bytes header = pattern(33, 1);
    keep_active_messages(*receiver, 1, &kept);
    every_size([&](const Data &out) -> Op & { return am_send(*ep, 1, header, out); },
               [&](const Bytes &in) -> Op & {
                   progress_until([&] { return kept != nullptr; }, "the handler");
                   return am_recv(*receiver, std::exchange(kept, nullptr), in);
               },
               1);
}

TEST_P(File, Puts)
{
    for (size_t size : {size_t(8), LONG}) {
        Bytes in = blank(size);
        const Part part(pattern(size, 1));
        const Region region(*receiver, in.data(), size);
        const Remote remote(*ep, region.describe());
        expect_all_ok({&put(*ep, part.data(), remote.base, remote.key), &flush(*ep)});
        EXPECT_TRUE(same(pattern(size, 1), in));
    }
}

TEST_P(File, ManyAtOnceAmongOtherMessages)
{
    std::list<Part> parts;
    std::vector<Bytes> plain, in;
    std::vector<Op *> ops;
    for (size_t i = 0; i < 12; i++) {
        plain.push_back(pattern(400 * KiB + i, i));
        in.push_back(blank(plain.back().size()));
        ops.push_back(&tag_send(*ep, i % 3 ? parts.emplace_back(plain[i]).data() : plain[i], i));
    }
    arrival(*receiver, in.size() - 1);
    for (size_t i = 0; i < in.size(); i++)
        ops.push_back(&tag_recv(*receiver, in[i], i));
    expect_all_ok(ops);
    for (size_t i = 0; i < in.size(); i++)
        EXPECT_TRUE(same(plain[i], in[i]));
}

// The mapping is of another file here, which shows where the bytes came from.
TEST_P(File, ShmAndTcpTakeItThroughTheDescriptor)
{
    exchange(*ep, *receiver);
    const size_t descriptors = open_descriptors();
    for (size_t size : {400 * KiB, LONG}) {
        const Part other(pattern(size, 2));
        Part part(pattern(size, 1));
        Bytes in = blank(size);
        part.file.buffer = other.file.buffer;
        EXPECT_OK(carry(part, in));
        EXPECT_TRUE(same(pattern(size, takes_file() ? 1 : 2), in));
    }
    EXPECT_TRUE(!takes_file() || open_descriptors() <= descriptors);
}

TEST_P(File, MappingServesIfTheDescriptorDoesNot)
{
    const int write_only = open("/dev/null", O_WRONLY | O_CLOEXEC), closed = 999'999;
    for (int fd : {write_only, closed}) {
        Part part(pattern(LONG, fd));
        Bytes in = blank(LONG);
        part.file.fd = fd;
        restart();
        EXPECT_OK(carry(part, in));
        EXPECT_TRUE(same(pattern(LONG, fd), in));
    }
    close(write_only);
}

// The others have only the mapping, in which the rest of the last page reads as zeros.
TEST_P(File, ShmAndTcpNoticeAFileThatIsCutShort)
{
    ep = &sender->connect(*receiver, HANDLED);
    const Part part(pattern(LONG, 1));
    Bytes in = blank(LONG);
    ASSERT_EQ(0, ftruncate(part.fd, SKIPPED + LONG - 2));
    const std::string log = stderr_of([&] { EXPECT_EQ(takes_file(), carry(part, in) != UCS_OK); });
    EXPECT_EQ(takes_file(), log.find("file ends before") != std::string::npos) << log;
}

TEST_P(File, DescriptorThatLeadsElsewhereIsNotReadOverShm)
{
    const Part part(pattern(LONG, 1)), other(pattern(LONG, 2));
    Bytes in = blank(LONG);
    Op &sent = tag_send(*ep, part.data(), 1);
    arrival(*receiver, 1);
    require(!is("shm") || dup2(other.fd, part.fd) >= 0, "another file");
    expect_all_ok({&tag_recv(*receiver, in, 1), &sent});
    EXPECT_TRUE(same(pattern(LONG, 1), in));
}

TEST_P(File, ChangeAfterAForcedCloseIsNotReceived)
{
    // Short, so that it would all be read before the receiver notices the close.
    const size_t size = 400 * KiB;
    ep = &sender->connect(*receiver, HANDLED);
    const Part part(pattern(size, 1));
    Bytes in = blank(size);
    tag_send(*ep, part.data(), 1);
    arrival(*receiver, 1);
    const Bytes later = pattern(size, 2);
    stderr_of([&] {
        receiver->paused = receiver != sender;
        ep->close(UCP_EP_CLOSE_FLAG_FORCE).wait();
        ASSERT_EQ(ssize_t(size), pwrite(part.fd, later.data(), size, SKIPPED));
        receiver->paused = false;
        const Op &received = tag_recv(*receiver, in, 1);
        EXPECT_TRUE(received.wait() != UCS_OK || same(pattern(size, 1), in));
    });
}

TEST_P(File, RefusesWhatCannotBe)
{
    Part part(pattern(100, 1));
    const auto refused = [](const std::function<Op &()> &post, const char *word) {
        EXPECT_TRUE(
            one_line(stderr_of([&] { EXPECT_EQ(UCS_ERR_INVALID_PARAM, post().wait()); }), word));
    };
    const auto send = [&]() -> Op & { return tag_send(*ep, part.data(), 1); };
    refused([&]() -> Op & { return tag_recv(*receiver, part.data(), 1); }, "not valid here");
    part.file.offset = INT64_MAX - 99;
    refused(send, "100 bytes");
    part.file = {part.file.buffer, SKIPPED, -1};
    refused(send, "descriptor -1");
    expect_all_ok(
        {&tag_send(*ep, {nullptr, 0, weft_dt_make_file()}, 1), &tag_recv(*receiver, NOTHING, 1)});
    exchange(*ep, *receiver);
}

} // namespace
