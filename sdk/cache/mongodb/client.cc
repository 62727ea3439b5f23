#include "sdk/cache/mongodb/client.h"

#include <algorithm>
#include <climits>
#include <cstdio>
#include <mutex>

#include "common/base/text.h"
#include "sdk/cache/failure.h"

namespace lockstep::cache::internal {
namespace {

int32_t ToMilliseconds(Clock::duration duration) {
  return static_cast<int32_t>(
      std::clamp<Duration::rep>(std::chrono::ceil<Duration>(duration).count(), 1, INT32_MAX));
}

constexpr uint32_t kNamespaceExistsError = 48;

// Set while this thread parses a URL, to suppress the driver's warnings, which would quote it.
thread_local bool* url_warning_flag = nullptr;

// Replaces the driver's default handler, which writes debug messages to standard output.
void LogWarnings(mongoc_log_level_t level, const char* domain, const char* message, void*) {
  if (level > MONGOC_LOG_LEVEL_WARNING) return;
  if (url_warning_flag) {
    *url_warning_flag = true;
  } else {
    std::fprintf(stderr, "MongoDB %s: %s\n", domain, MakePrintable(message).c_str());
  }
}

using Uri = std::unique_ptr<mongoc_uri_t, Deleter<mongoc_uri_destroy>>;

// Unlike the driver's errors, these never quote any part of `url`.
Uri ParseUri(const std::string& url) {
  // The driver would parse parts of an unescaped password as a host, a database or an option, and
  // then resolve them or quote them in errors.
  const size_t host_end = url.find_first_of("/?", url.find("//") + 2);
  if (std::ranges::count(url, '@') > 1 || url.find('@', host_end) != std::string::npos) {
    ThrowInvalidInput("the URL is malformed: escape any @ / or ? in its user, password or options");
  }
  bool has_warning = false;
  url_warning_flag = &has_warning;
  bson_error_t error;
  Uri uri(mongoc_uri_new_with_error(url.c_str(), &error));
  url_warning_flag = nullptr;
  if (!uri) ThrowInvalidInput("the URL is not a MongoDB connection string");
  if (has_warning)
    ThrowInvalidInput("the URL has an option that is unknown, repeated or has a bad value");
  return uri;
}

void InitializeDriver() {
  mongoc_init();
  mongoc_log_set_handler(LogWarnings, nullptr);
}

}  // namespace

MongodbClient::MongodbClient(const std::string& url, const StoreOptions& options)
    : semaphore_(options.max_connections) {
  static std::once_flag driver_initialized;
  std::call_once(driver_initialized, InitializeDriver);

  const Uri uri = ParseUri(url);
  const mongoc_host_list_t* const host = mongoc_uri_get_hosts(uri.get());
  server_description_ = fmt::format(
      "MongoDB at {}", host ? host->host_and_port : mongoc_uri_get_srv_hostname(uri.get()));
  const char* const database = mongoc_uri_get_database(uri.get());
  database_ = database && *database ? database : "lockstep";

  mongoc_uri_set_option_as_bool(uri.get(), MONGOC_URI_RETRYWRITES, false);
  for (const char* timeout_option : {MONGOC_URI_CONNECTTIMEOUTMS, MONGOC_URI_SOCKETTIMEOUTMS,
                                     MONGOC_URI_SERVERSELECTIONTIMEOUTMS}) {
    mongoc_uri_set_option_as_int32(uri.get(), timeout_option,
                                   ToMilliseconds(options.silence_timeout));
  }
  pool_.reset(mongoc_client_pool_new(uri.get()));
  if (!pool_)
    ThrowInvalidInput("{}: the driver does not support the URL's options", server_description_);
  mongoc_client_pool_set_error_api(pool_.get(), MONGOC_ERROR_API_VERSION_2);
  mongoc_client_pool_max_size(pool_.get(), static_cast<uint32_t>(options.max_connections));
}

Document MongodbClient::Read(Document command, Mode mode, Instant deadline) {
  // A standalone server rejects this read concern, and does not need it.
  if (mode == Mode::kStrong && IsReplicaSet(deadline)) {
    BCON_APPEND(command.get(), "readConcern", "{", "level", "linearizable", "}");
  }
  return Run(std::move(command), deadline);
}

Document MongodbClient::Write(Document command, Instant deadline) {
  BCON_APPEND(command.get(), "writeConcern", "{", "w", "majority", "j", BCON_BOOL(true), "}");
  Document reply = Run(std::move(command), deadline);
  if (reply && bson_has_field(reply.get(), "writeConcernError")) {
    ThrowCacheFailure(Fault::kUnavailable, "{}: no majority confirmed the write",
                      server_description_);
  }
  return reply;
}

// A standalone server is queried every time, since it may restart as part of a replica set.
bool MongodbClient::IsReplicaSet(Instant deadline) {
  if (!known_replicated_) {
    const Document hello_reply = Run(Document(BCON_NEW("hello", BCON_INT32(1))), deadline);
    if (bson_has_field(hello_reply.get(), "setName") || bson_has_field(hello_reply.get(), "msg")) {
      known_replicated_ = true;
    }
  }
  return known_replicated_;
}

Document MongodbClient::Run(Document command, Instant deadline) {
  const FairSemaphore::Permit permit = semaphore_.Acquire(deadline);
  if (!permit)
    throw NotSentFailure(server_description_ + ": no connection became available in time");
  BCON_APPEND(command.get(), "maxTimeMS", BCON_INT32(ToMilliseconds(deadline - Clock::now())));

  mongoc_client_t* const client = mongoc_client_pool_pop(pool_.get());
  bson_t reply;
  bson_error_t error;
  const bool succeeded = mongoc_client_command_simple(client, database_.c_str(), command.get(),
                                                      /*read_prefs=*/nullptr, &reply, &error);
  mongoc_client_pool_push(pool_.get(), client);
  Document reply_copy(bson_copy(&reply));
  bson_destroy(&reply);

  if (succeeded) return reply_copy;
  if (error.domain == MONGOC_ERROR_SERVER &&
      (error.code == MONGOC_ERROR_DUPLICATE_KEY || error.code == kNamespaceExistsError)) {
    return Document();
  }
  if (error.domain == MONGOC_ERROR_CLIENT && error.code == MONGOC_ERROR_CLIENT_AUTHENTICATE) {
    ThrowInvalidInput("{}: {}", server_description_, error.message);
  }
  ThrowCacheFailure(Fault::kUnavailable, "{}: {}", server_description_, error.message);
}

}  // namespace lockstep::cache::internal
