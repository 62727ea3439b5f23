#include "sdk/cache/core/entry_client.h"

#include <algorithm>

#include "sdk/cache/core/backoff.h"
#include "sdk/cache/core/checks.h"

namespace lockstep::cache::internal {

std::string AddLengthPrefix(std::string_view bytes) {
  return fmt::format(":{}:{}", bytes.size(), bytes);
}

EntryClient::EntryClient(std::shared_ptr<Backend> backend, CacheOptions options)
    : backend_(std::move(backend)), options_(std::move(options)) {
  if (!backend_) ThrowInvalidInput("a Cache needs a back end");
  CheckIdentifier("prefix", options_.prefix);
  CheckDuration("request_timeout", options_.request_timeout);
  CheckDuration("update_timeout", options_.update_timeout);
}

std::string EntryClient::MakeCacheKey(std::string_view key_namespace, std::string_view key) const {
  CheckKey(key);
  std::string cache_key;
  cache_key.reserve(options_.prefix.size() + key_namespace.size() + key.size() + 2);
  cache_key.append(options_.prefix).append(1, ':').append(key_namespace).append(1, ':').append(key);
  return cache_key;
}

template <typename Request>
auto EntryClient::SendRequest(Instant max_deadline, Request request) {
  try {
    return request(std::min(max_deadline, Clock::now() + options_.request_timeout));
  } catch (const Failure&) {
    counters_.Add(Counter::kCacheErrors);
    throw;
  }
}

std::optional<Entry> EntryClient::Get(const std::string& cache_key, Instant max_deadline) {
  return SendRequest(max_deadline, [&](Instant deadline) -> std::optional<Entry> {
    std::optional<std::string> bytes = backend_->Get(cache_key, deadline);
    if (!bytes) return std::nullopt;
    return Decode(std::move(*bytes));
  });
}

void EntryClient::Set(const std::string& cache_key, const Entry& entry, WriteOptions write_options,
                      Instant max_deadline) {
  SendRequest(max_deadline, [&](Instant deadline) {
    backend_->Set(cache_key, {Encode(entry), write_options.ttl, write_options.fenced}, deadline);
  });
}

void EntryClient::Drop(const std::string& cache_key, Instant max_deadline) {
  SendRequest(max_deadline, [&](Instant deadline) { backend_->Drop(cache_key, deadline); });
}

bool EntryClient::CompareAndSwap(const std::string& cache_key, const Entry* expected,
                                 const Entry& entry, WriteOptions write_options,
                                 Instant max_deadline) {
  const std::string bytes = Encode(entry);
  const Item item{bytes, write_options.ttl, write_options.fenced};
  return SendRequest(max_deadline, [&](Instant deadline) {
    return expected ? backend_->Swap(cache_key, EncodeHeader(*expected), item, deadline)
                    : backend_->Add(cache_key, item, deadline);
  });
}

bool EntryClient::CompareAndDelete(const std::string& cache_key, const Entry& expected,
                                   Instant max_deadline) {
  return SendRequest(max_deadline, [&](Instant deadline) {
    return backend_->Release(cache_key, EncodeHeader(expected), deadline);
  });
}

RetryDeadlines EntryClient::MakeRetryDeadlines() const {
  const Instant retry_until = Clock::now() + options_.update_timeout;
  return {retry_until, retry_until + options_.request_timeout};
}

Row EntryClient::Update(const std::string& cache_key, const Change& change,
                        WriteOptions write_options, const RetryDeadlines& deadlines) {
  const Row absent_row;
  Backoff backoff(deadlines.retry_until);
  do {
    const std::optional<Entry> current = Get(cache_key, deadlines.completion);
    Entry new_entry = MakeFilledEntry(change(current ? current->row : absent_row));
    if (new_entry.row) CheckValue(*new_entry.row);
    if (Clock::now() >= deadlines.completion) {
      ThrowCacheFailure(Fault::kUnavailable, "the deadline passed before {} was written",
                        Quote(cache_key));
    }
    const bool applied = RunWriteAndClassifyFailure([&] {
      if (new_entry.row)
        return CompareAndSwap(cache_key, current ? &*current : nullptr, new_entry, write_options,
                              deadlines.completion);
      return !current || CompareAndDelete(cache_key, *current, deadlines.completion);
    });
    if (applied) return std::move(new_entry.row);
    counters_.Add(Counter::kConflicts);
  } while (backoff.Sleep());
  ThrowCacheFailure(Fault::kBusy, "updating {} conflicted with other writers for {}",
                    Quote(cache_key), FormatDuration(options_.update_timeout));
}

void EntryClient::ReportError(const std::exception& error) const {
  if (options_.on_error) options_.on_error(error.what());
}

}  // namespace lockstep::cache::internal
