// One connection that uses memcached's meta protocol, for one thread at a time.
//
// A restarted server reuses CAS numbers, so a number is valid only on the connection that obtained
// it. libmemcached reconnects transparently, and so cannot be used.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "sdk/cache/net/socket.h"

namespace lockstep::cache::internal {

class MemcachedConnection {
 public:
  struct Reply {
    std::string code;  // VA, HD, EN, NS, EX or NF.
    uint64_t cas = 0;
    std::string value;
  };

  // Throws an Error if the server has CAS disabled.
  MemcachedConnection(const Address& address, Instant deadline);

  // Throws a Failure unless the reply's code is in `expected_codes`, a list such as "HD NF".
  Reply SendRequest(std::string_view request, std::string_view expected_codes, Instant deadline);

  // Caches the CAS numbers of the last few items read or written on this connection, by item head.
  void CacheCas(std::string_view item_bytes, uint64_t cas);
  [[nodiscard]] std::optional<uint64_t> FindCachedCas(std::string_view head) const;

  [[nodiscard]] int fd() const { return socket_.fd(); }
  [[nodiscard]] bool reusable() const { return reusable_; }

 private:
  struct CasEntry {
    std::string head;
    uint64_t cas = 0;
  };

  std::string ReadLine(Instant deadline);
  std::string ReadBytes(size_t size, Instant deadline);
  void ReadMore(Instant deadline);

  Socket socket_;
  std::string read_buffer_;
  bool reusable_ = true;
  std::array<CasEntry, 4> recent_cas_;  // Most recent first.
};

}  // namespace lockstep::cache::internal
