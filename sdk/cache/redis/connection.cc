#include "sdk/cache/redis/connection.h"

#include <hiredis.h>

#include <array>
#include <new>

#include "common/base/error.h"
#include "common/base/text.h"
#include "sdk/cache/redis/slots.h"

namespace lockstep::cache::internal {
namespace {

void SendCommand(Socket& socket, RedisConnection::Command command, Instant deadline) {
  constexpr size_t kMaxArguments = 9;
  std::array<const char*, kMaxArguments> arguments{};
  std::array<size_t, kMaxArguments> sizes{};
  int argument_count = 0;
  for (const std::string_view argument : command) {
    arguments.at(argument_count) = argument.empty() ? "" : argument.data();
    sizes.at(argument_count++) = argument.size();
  }
  char* bytes = nullptr;
  const auto size = redisFormatCommandArgv(&bytes, argument_count, arguments.data(), sizes.data());
  if (size < 0) throw std::bad_alloc();
  const std::unique_ptr<char, decltype(&redisFreeCommand)> bytes_owner(bytes, redisFreeCommand);
  socket.Send({bytes, static_cast<size_t>(size)}, deadline);
}

}  // namespace

RedisConnection::RedisConnection(const Address& address, const Url& url, Instant deadline)
    : host_(address.host),
      socket_("Redis", address, deadline),
      reader_(redisReaderCreate(), redisReaderFree) {
  if (!reader_) throw std::bad_alloc();
  if (!url.password.empty()) {
    RunCommand({"AUTH", url.user.empty() ? "default" : url.user, url.password}, deadline);
  }
  if (!url.path.empty() && url.path != "0") RunCommand({"SELECT", url.path}, deadline);
  const std::string info = RunTextCommand({"INFO", "server"}, deadline);
  run_id_ = GetInfoField(info, "run_id");
  is_clustered_ = GetInfoField(info, "redis_mode") == "cluster" ||
                  GetInfoField(info, "server_mode") == "cluster";  // Valkey's name for it.
  if (run_id_.empty())
    ThrowInvalidInput("{} reports no run_id; proxies are not supported",
                      socket_.server_description());
}

RedisConnection::Reply RedisConnection::RunCommand(Command command, Instant deadline) {
  reusable_ = false;
  SendCommand(socket_, command, deadline);
  void* raw_reply = nullptr;
  while (!raw_reply) {
    std::array<char, 16384> buffer;
    const std::string_view bytes = socket_.Receive(buffer, deadline);
    if (redisReaderFeed(reader_.get(), bytes.data(), bytes.size()) != REDIS_OK ||
        redisReaderGetReply(reader_.get(), &raw_reply) != REDIS_OK) {
      socket_.ThrowUnavailable(reader_->errstr);
    }
  }
  const std::unique_ptr<redisReply, decltype(&freeReplyObject)> reply(
      static_cast<redisReply*>(raw_reply), freeReplyObject);
  reusable_ = true;
  if (reply->type == REDIS_REPLY_ERROR) ThrowErrorReply({reply->str, reply->len}, *command.begin());
  if (!reply->str) return {.integer = reply->integer};
  return {.text = std::string(reply->str, reply->len)};
}

std::string RedisConnection::RunTextCommand(Command command, Instant deadline) {
  return RunCommand(command, deadline).text.value_or("");
}

void RedisConnection::ThrowErrorReply(std::string_view error, std::string_view command) const {
  const std::string_view code = error.substr(0, error.find(' '));
  if (code == "MOVED" || code == "ASK") {
    throw Redirect{ParseNodeAddress(error.substr(error.rfind(' ') + 1), host_), code == "ASK"};
  }
  // Redis 6 wraps a script's error in its own.
  if (code == "READONLY" || (code == "ERR" && error.contains("-READONLY "))) {
    throw ReadOnlyReplicaFailure(
        fmt::format("{}: {} failed: {}", socket_.server_description(), command, Quote(error)));
  }
  // Omit the server's message, which could contain the password.
  if (code == "NOAUTH" || code == "WRONGPASS") {
    ThrowInvalidInput("{} rejected the user or password", socket_.server_description());
  }
  // A server with too many clients also replies ERR to the first command, but that is transient.
  const bool no_such_database =
      command == "SELECT" && code == "ERR" && !error.starts_with("ERR max number of clients");
  if (no_such_database)
    ThrowInvalidInput("{} lacks the URL's database: {}", socket_.server_description(),
                      Quote(error));
  if (command == "AUTH") socket_.ThrowUnavailable("cannot log in");
  socket_.ThrowUnavailable(fmt::format("{} failed: {}", command, Quote(error)));
}

}  // namespace lockstep::cache::internal
