#include "sdk/cache/memcached/connection.h"

#include <algorithm>
#include <charconv>

#include "common/base/error.h"
#include "common/base/text.h"
#include "sdk/cache/backend.h"

namespace lockstep::cache::internal {
namespace {

constexpr std::string_view kLineEnd = "\r\n";
constexpr size_t kMaxLineBytes = 4096;
constexpr size_t kMaxItemBytes = 2 * kMaxValueBytes;

// Returns the number that follows `prefix` in `line`, or 0.
uint64_t ParseNumberAfter(std::string_view line, std::string_view prefix) {
  uint64_t number = 0;
  if (const size_t position = line.find(prefix); position != line.npos) {
    std::from_chars(line.data() + position + prefix.size(), line.data() + line.size(), number);
  }
  return number;
}

}  // namespace

MemcachedConnection::MemcachedConnection(const Address& address, Instant deadline)
    : socket_("memcached", address, deadline) {
  socket_.Send("stats settings\r\n", deadline);
  bool has_cas = false;
  for (std::string line; (line = ReadLine(deadline)) != "END";) {
    if (!line.starts_with("STAT ")) socket_.ThrowUnavailable("unexpected reply " + Quote(line));
    has_cas |= line == "STAT cas_enabled yes";
  }
  if (!has_cas)
    ThrowInvalidInput("{} has CAS disabled; start it without -C", socket_.server_description());
}

MemcachedConnection::Reply MemcachedConnection::SendRequest(std::string_view request,
                                                            std::string_view expected_codes,
                                                            Instant deadline) {
  reusable_ = false;
  socket_.Send(request, deadline);
  const std::string line = ReadLine(deadline);
  Reply reply{.code = line.substr(0, line.find(' ')), .cas = ParseNumberAfter(line, " c")};
  if (reply.code.size() != 2 || expected_codes.find(reply.code) == expected_codes.npos) {
    socket_.ThrowUnavailable("unexpected reply " + Quote(line));
  }
  if (reply.code == "VA") {
    const size_t size = ParseNumberAfter(line, "VA ");
    if (size > kMaxItemBytes) socket_.ThrowUnavailable("the item is too large");
    reply.value = ReadBytes(size, deadline);
  }
  reusable_ = true;
  return reply;
}

void MemcachedConnection::CacheCas(std::string_view item_bytes, uint64_t cas) {
  const std::string_view head = item_bytes.substr(0, kHeaderBytes);
  if (recent_cas_.front().head != head) std::ranges::rotate(recent_cas_, recent_cas_.end() - 1);
  recent_cas_.front().head = head;
  recent_cas_.front().cas = cas;
}

std::optional<uint64_t> MemcachedConnection::FindCachedCas(std::string_view head) const {
  for (const CasEntry& cas_entry : recent_cas_) {
    if (cas_entry.head == head) return cas_entry.cas;
  }
  return std::nullopt;
}

std::string MemcachedConnection::ReadLine(Instant deadline) {
  size_t end = 0;
  while ((end = read_buffer_.find(kLineEnd)) == std::string::npos) {
    if (read_buffer_.size() > kMaxLineBytes)
      socket_.ThrowUnavailable("the reply line is too long for the memcached protocol");
    ReadMore(deadline);
  }
  return ReadBytes(end, deadline);
}

// Also consumes the CRLF that follows the bytes.
std::string MemcachedConnection::ReadBytes(size_t size, Instant deadline) {
  while (read_buffer_.size() < size + kLineEnd.size()) ReadMore(deadline);
  std::string bytes = read_buffer_.substr(0, size);
  read_buffer_.erase(0, size + kLineEnd.size());
  return bytes;
}

void MemcachedConnection::ReadMore(Instant deadline) {
  std::array<char, 16384> buffer;
  read_buffer_ += socket_.Receive(buffer, deadline);
}

}  // namespace lockstep::cache::internal
