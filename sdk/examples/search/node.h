// The server side: the endpoints that any service needs in order to run beside an agent.
//
//   GET  /search?q=...   the service's own work, behind the gate
//   POST /reload         the agent's reload hook: replaces the data with <data-dir>/index/current
//   POST /load           the agent's load hook: loads a version beside those in memory
//   POST /unload         the agent's unload hook: frees a version
//   GET  /health         the agent's health hook: 200 once the version is loaded and warm. It
//                        names that version, for --health-expect 'loaded {version}'.
//
// The agent sends the version and its directory in the headers Lockstep-Hook-Version and
// Lockstep-Hook-Data-Path. Without a version, /health checks the one that `current` links to.
#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <string>

#include "sdk/examples/search/client.h"
#include "sdk/routing/gate.h"
#include "sdk/routing/router.h"

namespace search {

struct NodeOptions {
  std::filesystem::path data_dir;
  std::string host = "127.0.0.1";
  int port = 0;                                   // 0 takes any free port.
  std::chrono::milliseconds warm_up_duration{0};  // Simulates the load time of a large index.
  bool unpaired = false;  // Ignores versions, to show what goes wrong. Do not copy.
};

// Handles admitted requests with one version of the data. Called concurrently.
using RequestHandler = std::function<Reply(const std::string& query, const lockstep::Ticket& ticket,
                                           lockstep::Router& router)>;

// Loads one version, or throws.
using VersionLoader = std::function<RequestHandler(const std::filesystem::path& version_directory)>;

// Prints "listening on HOST:PORT" and serves until `wait_for_stop` returns.
void RunNode(const NodeOptions& options, const VersionLoader& load_version,
             const std::function<void()>& wait_for_stop);

}  // namespace search
