#include "agent/haproxy/haproxy_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "agent/haproxy/hook_filter.h"
#include "agent/haproxy/layout.h"
#include "common/routing/request_counts.h"

namespace lockstep {
namespace {

using namespace fmt::literals;

constexpr const char* kLatencyBucketsFile = "latency-buckets.map";
constexpr const char* kRefusalFile = "refusal.http";
constexpr const char* kReadyFile = "ready.http";
constexpr const char* kTimeoutUnitsFile = "timeout-units.map";
constexpr const char* kUnavailableFile = "unavailable.http";

// Replaced last by the result of BuildAllowedTargetPattern(), whose < > must not become { }.
constexpr std::string_view kPatternPlaceholder = "ALLOWED TARGET PATTERN";

// In these templates, < > are replaced by HAProxy's { }, which fmt reserves for its arguments. Any
// change to their output makes an upgraded agent replace its HAProxy. layout.h explains the names.
//
// With `http-reuse safe`, a client's first request never uses a connection that the server is
// closing as idle. A later request sees its own connection close, as it would with no proxy.
//
// TCP keep-alive, unlike `option abortonclose`, tells a closed client from a half-closed one. See
// abandoned_requests.h. It also ends the connections of a dead host, so the timeouts of a request
// are as long as HAProxy allows.
//
// A new HAProxy inherits each socket whose path has the same spelling, and both processes then
// accept on it. Every path therefore goes through {sockets}, which depends on the configuration.
constexpr const char* kGlobalTemplate =
    R"(# Written by lockstep-agent, which changes the state at run time and rewrites this file.
global
  description {config_hash}
  nbthread {threads}
  fd-hard-limit 60000
  noreuseport
  tune.bufsize 69632
  tune.maxrewrite 2048
  tune.http.maxhdr 300
  pidfile haproxy.pid
  stats socket unix@{sockets}/../../{admin_socket} mode 600 level admin expose-fd listeners
  set-var {unversioned_count} int(0)
  set-var {mismatch_until} int(0)
  set-var {abort_count} int({unknown_abort_count})
  set-var {abort_time} int(0)
  set-var {missed_deadline} int(0)
  set-var {call_with_header} int(0)
  set-var {call_without_header} int(0)
{variables}
defaults
  mode http
  option http-ignore-probes
  option http-no-delay
  http-reuse safe
  option clitcpka
  clitcpka-idle 15s
  clitcpka-intvl 15s
  clitcpka-cnt 40
  option srvtcpka
  srvtcpka-idle 15s
  srvtcpka-intvl 15s
  srvtcpka-cnt 40
  timeout connect 1s
  timeout http-request 5m
  timeout http-keep-alive 1h
  timeout client 24d
  timeout server 24d
  timeout tunnel 24d

backend nowhere
  http-request return errorfile {unavailable_file} if < req.hdr(content-type) -m beg application/grpc >
  http-request return status 503 content-type text/plain string "lockstep: no route to this service\n"
)";

constexpr const char* kGateTemplate = R"(
frontend gate
  bind {address}
  option forwardfor
{deadline_rules}{log_rules}{hook_filter}  http-request del-header lockstep-hook -m beg
  http-request del-header lockstep_hook -m beg
{selection_rules}  default_backend {checked_backend}

frontend refusal
  bind unix@{sockets}/refusal.sock mode 600
  {buffer_body}
  http-request return errorfile {refusal_file}
)";

constexpr const char* kSelectByHeaderTemplate =
    R"(  use_backend {exact_backend} if < req.fhdr(lockstep-version),strcmp({selector_header}) eq 0 > {no_mismatch}
)";
constexpr const char* kSelectByEntryTemplate =
    R"(  use_backend {checked_backend} if < req.hdr(lockstep-version),strcmp({selector_entry}) eq 0 >
)";
// While a callee mismatch closes one instance, the other gets its share.
constexpr const char* kSelectByMismatchTemplate =
    R"(  use_backend {checked_backend} if !{other_no_mismatch} {no_mismatch} !< var({selector_header}) -m str {empty} >
)";
constexpr const char* kSelectByShareTemplate =
    R"(  use_backend {checked_backend} if < rand({full_share}),sub({share}) lt 0 >
)";

// A service's own 425 must not be retried as a gate refusal, so it is sent as a 409 with
// Lockstep-Status, and the caller's sidecar restores it.
constexpr const char* kGateBackendsTemplate = R"(
backend {exact_backend}
{log_rules}{connect_rules}{count_rules}  http-response set-header Lockstep-Version %[var({node_versions})]
  http-response set-header Lockstep-Status 425 if < status 425 >
  http-response set-status 409 if < status 425 >
{exact_servers}
backend {checked_backend}
{log_rules}{connect_rules}{count_rules}  acl routed req.fhdr(lockstep-version) -m found
  acl routed req.hdr(lockstep-gateway) -m found
  http-request set-var(txn.routed) bool(true) if routed
  http-request set-var(txn.any) bool(true) if < req.fhdr(lockstep-version) -m str * >
  acl any_version var(txn.any) -m found
  http-request del-header Lockstep-Version if any_version
  acl named req.fhdr(lockstep-version) -m len gt 0
  acl closed var({open}) -m str {empty}
  acl closed date,sub({mismatch_until}) lt 0
  http-request set-var(txn.refused) bool(true) if closed
  http-request set-var(txn.refused) bool(true) if < req.fhdr_cnt(lockstep-version) gt 1 >
  http-request set-var(txn.refused) bool(true) if named !< req.fhdr(lockstep-version) -m reg '^ *[\w.-]+=[\w.:+-]+( *, *[\w.-]+=[\w.:+-]+)* *$' >
{checks}  acl refused var(txn.refused) -m found
  http-request return errorfile {unavailable_file} if refused !< var(txn.routed) -m found > < req.hdr(content-type) -m beg application/grpc >
  http-request return status 425 if closed
  http-request return status 425 if refused < var({node_versions}) -m str {empty} >
  http-request return status 425 hdr Lockstep-Version %[var({node_versions})] if refused
  http-request set-var({unversioned_count}) var({unversioned_count}),add(1) if < var(txn.unstamped) -m found >
{completions}  http-request set-header Lockstep-Version %[var({node_versions})] if !named !< var({node_versions}) -m str {empty} >
  http-request set-var(txn.stamp) req.fhdr(lockstep-version)
  http-response set-header Lockstep-Version %[var(txn.stamp)] if < var(txn.stamp) -m len gt 0 >
  http-response set-header Lockstep-Status 425 if < status 425 > < var(txn.routed) -m found >
  http-response set-status 409 if < status 425 > < var(txn.routed) -m found >
{checked_servers})";

// At a call's deadline, a gRPC server may send the final status by itself while its handler works
// on, which HAProxy takes for a complete response. So a call that ends after 90% of its timeout is
// an abort. Only a log format is evaluated at the end of a stream; without an access log, the line
// is dropped. Without %B, the byte count, it would be evaluated at the response's headers. The
// integer division gives 1 once `txn.deadline`, in Unix milliseconds, has passed, and otherwise 0.
constexpr const char* kGrpcDeadlineTemplate = R"(  acl timed req.hdr(grpc-timeout) -m found
  http-request set-var(txn.start) date(0,ms) if < fc_http_major 2 > timed
  http-request set-var(txn.deadline) req.hdr(grpc-timeout),set-var(txn.timeout),map_end_int({units_file}),mul(txn.timeout),div(1111111),add(txn.start) if < fc_http_major 2 > timed
)";
constexpr const char* kDeadlineLogFormat =
    "%B%[date(1,ms),div(txn.deadline),mul(txn.deadline),set-var({missed_deadline},iflt)]";
constexpr const char* kNoAccessLogTemplate =
    R"(  http-request set-log-level silent unless < fc_http_major 2 > timed
  log stderr format raw local0 emerg
  log-format {end_of_stream}
)";

// See access_log.h. FormatAccessLogEntry() parses the records, and ignores their second field. Text
// from a client or a service is in hexadecimal, so it cannot contain a separator.
constexpr const char* kAccessLogRingTemplate = R"(
ring {ring}
  format raw
  maxlen 8192
  size 8388608
)";
constexpr const char* kAccessLogTemplate =
    R"(  http-request set-header X-Request-Id %[uuid] unless < req.fhdr(x-request-id) -m len gt 0 >
  http-request set-var(txn.log_request_id) req.fhdr(x-request-id),bytes(0,256),hex
  http-request set-var(txn.log_method) method,bytes(0,32),hex
  http-request set-var(txn.log_path) path,bytes(0,1024),hex
  log ring@{ring} len 8192 format raw local0
  log-format '%[date(0,us)] {end_of_stream} %ci %ST %Ta {server} %[var(txn.log_request_id)] %[var(txn.log_version),bytes(0,1024),hex] %[var(txn.log_method)] %[var(txn.log_path)]'
)";
constexpr const char* kGateLogTemplate =
    R"(  http-request set-var(txn.log_version) var({node_versions}) unless < var({node_versions}) -m str {empty} >
)";

// Behind the retry backend, only the inner frontend knows the server, and returns it in a header.
constexpr const char* kGatewayLogTemplate =
    R"(  http-after-response set-var(txn.log_version) res.fhdr(lockstep-version)
  http-after-response set-var(txn.log_server) srv_name unless < be_name -m beg {retry_backend} >
  http-after-response set-var(txn.log_server) res.fhdr(lockstep-server) if < be_name -m beg {retry_backend} > < res.fhdr(lockstep-server) -m reg '^\S+$' >
  http-after-response del-header Lockstep-Server
)";
constexpr const char* kServerHeaderRule =
    "  http-after-response set-header Lockstep-Server %[srv_name]\n";

// After a connect timeout, HAProxy closes a reused client connection with no response. So a failed
// connection is retried on a second server, which refuses. Its id makes it the last choice. The
// timeout outlasts the SYN retransmissions at 1, 3 and 7 seconds that a full backlog causes.
constexpr const char* kGateConnectTemplate = R"(  balance first
  timeout connect 8s
  retries 1
  option redispatch 1
  errorfile 503 {refusal_file}
  server {refusal_server} unix@{sockets}/refusal.sock id 1000000 pool-max-conn 0
  http-response return errorfile {refusal_file} if < srv_id 1000000 >
  http-after-response set-status 425 if < srv_id 1000000 >
)";

// Counts responses by server and latency bucket; see gate_counts.h. It follows the rules above,
// which end the processing of a refusal. The gRPC codes are UNKNOWN, DEADLINE_EXCEEDED,
// INTERNAL, UNAVAILABLE and DATA_LOSS. Any client can cause 501, 505 and UNIMPLEMENTED.
constexpr const char* kGateCountTemplate =
    R"(  stick-table type integer size 64k store gpc0,http_req_cnt
  http-request set-var(txn.received) date(0,us)
  http-response set-var(txn.server) srv_id,mul({keys_per_server})
  http-response track-sc0 date(0,us),sub(txn.received),map_int_int({buckets_file},0),add(txn.server)
  http-response sc-inc-gpc0(0) if < status 500 502:504 506:599 > || < res.fhdr({result_header}) -m str {error_result} > || < res.fhdr(grpc-status) -m str 2 4 13 14 15 >
)";

// HAProxy builds the `url` of an HTTP/2 request from its :authority, which could end the path
// early.
constexpr const char* kHookFilterTemplate =
    R"(  http-request return status 403 content-type text/plain string "lockstep: this is the endpoint of a hook\n" unless < url -m reg -i '{pattern}' >
  http-request return status 400 content-type text/plain string "lockstep: the host is malformed\n" if < req.fhdr(host) -m reg '[/?#\\]' > || < url -m reg -i '^[a-z][a-z0-9+.-]*://[^/]*\\' >
)";

constexpr const char* kVersionCheckTemplate =
    R"(  acl names{i} req.hdr(lockstep-version) -m beg {dataset}=
  http-request set-var(txn.refused) bool(true) if names{i} !< req.hdr(lockstep-version),strcmp({entry}) eq 0 >
  http-request set-var(txn.refused) bool(true) if names{i} < req.fhdr(lockstep-version) -m reg '(^|[ ,])\Q{dataset}\E=.*[ ,]\Q{dataset}\E=' >
  http-request set-var(txn.unstamped) bool(true) if !names{i} !any_version < var({observed}) -m str yes >
  http-request set-var(txn.refused) bool(true) if !names{i} !any_version < var({required}) -m str yes >
)";

constexpr const char* kAppendVersionEntryTemplate =
    R"(  http-request set-header Lockstep-Version "%[req.fhdr(lockstep-version)], %[var({entry})]" if named !names{i} !< var({entry}) -m str {empty} >
)";

// Once the agent is gone its port may be another program's, so only known paths are forwarded.
constexpr const char* kEndpointsTemplate = R"(
frontend http
  bind {address}
  option httpclose
  timeout client 30s
  timeout http-request 30s
{host_rewrite}  http-request set-path /unknown unless < path /ready /healthz /metrics >
  use_backend {ready_backend} if < path /ready > < var({ready}) -m str yes >
  default_backend {agent_backend}

backend {ready_backend}
  retries 0
  timeout connect 500ms
  timeout server 500ms
  errorfile 502 {ready_file}
  errorfile 503 {ready_file}
  errorfile 504 {ready_file}
{ready_servers}
backend {agent_backend}
  retries 0
  timeout server 30s
{agent_servers})";

// The agent listens on loopback, where it accepts only a local name.
constexpr const char* kHostRewrite = "  http-request set-header Host localhost\n";

// A request can be retried only if its whole body is buffered when it is first forwarded.
constexpr const char* kBodyBufferingRule =
    "http-request wait-for-body time 1h if !METH_GET < req.hdr_val(content-length) 1:60000 >";

constexpr const char* kCallFrontendTemplate = R"(
# To {service}.
frontend {frontend}
  bind {address}
{log_rules}  http-request set-var(txn.grpc) bool(true) if < fc_http_major 2 > < req.hdr(content-type) -m beg application/grpc >
  {buffer_body}
  acl lengthy req.hdr_val(content-length) gt 60000
  acl lengthy req.hdr(transfer-encoding) -m found
  http-request set-var(txn.once) bool(true) if !METH_GET !< fc_http_major 2 > lengthy
{request_rules}  use_backend {retry_backend}{call} if < var({is_partial_pool}) -m str yes > !< fc_http_major 2 > !< var(txn.once) -m found >{if_unversioned} !< stopping >
{pool_rules}  default_backend nowhere
{mismatch_rules}  http-response return errorfile {unavailable_file} if < status 425 > < var(txn.grpc) -m found >
{refusal_to_503}  http-response set-status 425 if < status 409 > < res.hdr(lockstep-status) -m str 425 >
  http-response del-header Lockstep-Status if < status 425 >
)";

constexpr const char* kCallRetryTemplate = R"(backend {retry_backend}{call}
  balance first
  retries 1
  retry-on 425
  option redispatch 1
  server pool unix@{sockets}/pool{call}.sock
  server all unix@{sockets}/all{call}.sock
frontend pool{call}
  bind unix@{sockets}/pool{call}.sock mode 600
{server_header}  {buffer_body}
{pool_rules}  default_backend nowhere
frontend all{call}
  bind unix@{sockets}/all{call}.sock mode 600
{server_header}  {buffer_body}
  use_backend %[var({fallback_backend})]
  default_backend nowhere
)";

constexpr const char* kNodeHeaderTemplate =
    R"(  acl stamped req.fhdr(lockstep-version) -m len gt 0
  http-request set-var({call_with_header}) int(1) if stamped
  http-request set-var({call_without_header}) int(1) unless stamped
{refusal_rules}  http-request set-header Lockstep-Version %[var({call_header})] unless stamped
)";
constexpr const char* kMissingHeaderTemplate =
    R"(  acl unknown_version var({call_header}) -m str {empty}
  http-request return errorfile {unavailable_file} if !stamped unknown_version < var(txn.grpc) -m found >
  http-request return status 503 content-type text/plain string "lockstep: this call needs a Lockstep-Version header, because the service has two versions or none\n" if !stamped unknown_version
)";

// If every retry was refused, the last by a node on another version, this node's version is
// outdated, and its gate refuses requests for 2 seconds. A non-retryable request is no evidence.
constexpr const char* kCalleeMismatchTemplate =
    R"(  http-response set-var({mismatch_until}) date(2) if < status 425 > !< var(txn.once) -m found > < res.hdr(lockstep-version) -m beg {dataset}= > !< res.hdr(lockstep-version),strcmp({entry}) eq 0 >{if_called_with_entry}
)";

// With two instances, a refusal concerns only an instance whose entry the call had.
constexpr const char* kCallEntryTemplate =
    R"(  http-request set-var({called_with_entry}) bool(true) if < req.hdr(lockstep-version),strcmp({entry}) eq 0 >
)";

constexpr const char* kGatewayHeaderTemplate = R"(  option forwardfor
  http-request set-header Lockstep-Gateway 1
  http-request set-var(txn.unnamed) bool(true) unless < req.fhdr(lockstep-version) -m len gt 0 >
  http-request set-header Lockstep-Version * if < var({has_callers}) -m str yes > < var(txn.unnamed) -m found >
)";

constexpr const char* kVersionPoolTemplate =
    R"(  use_backend %[var({backend})] if < req.hdr(lockstep-version),strcmp({entry}) eq 0 >
)";

// A refusal marks the routes as stale, and requests then use the fallback pool until a server that
// the routes list as serving accepts one. A refused request that names a version is ignored,
// because the client may have named a wrong one.
constexpr const char* kStaleRoutesTemplate =
    R"(  use_backend %[var({backend})] if < var({routes_stale}) -m int 1 >
  http-response set-var({routes_stale}) int(1) if < status 425 > < var(txn.unnamed) -m found >
  http-response set-var({routes_stale}) int(0) if !< status 425 > < srv_name -m sub {serving_tag}_ >
)";

// A client that names no version may not know the 425 refusal, so it gets a 503.
constexpr const char* kRefusalTo503Rule =
    R"(  http-response set-status 503 if < status 425 > < var(txn.unnamed) -m found >
)";

// Only requests that the service cannot have seen are retried. A pool of one server does not retry
// a refusal: it would refuse again, and retry support costs each request a copy of its buffer.
constexpr const char* kPoolTemplate = R"(backend {name}
  balance roundrobin
  timeout connect {connect_timeout}s
  retries {retries}
  retry-on {retry_causes}
  option redispatch 1
{servers})";

std::string FormatBindAddress(const Address& address) {
  return fmt::format("{}:{}", address.host, address.port);
}

// Maps microseconds to a bucket index. HAProxy uses the first range that matches.
std::string FormatLatencyBuckets() {
  std::string text;
  for (const auto& [index, bound] : std::views::enumerate(kLatencyBounds))
    text += fmt::format(":{} {}\n", bound.count(), index);
  return text + fmt::format("0: {}\n", kLatencyBounds.size());
}

struct ConfigFormatter {
  [[nodiscard]] ConfigFormatter WithInstance(size_t index) const {
    return {settings, plan, config_hash, index};
  }

  [[nodiscard]] std::string GetName(const std::string& name) const {
    return layout::GetInstanceName(name, instance);
  }

  // With a single instance, its version header takes the role of the variable `name`.
  [[nodiscard]] std::string GetHeaderVariable(const char* name) const {
    return settings.is_single_instance() ? layout::kVersionHeaderVariable : GetName(name);
  }

  [[nodiscard]] std::string FormatGlobal() const {
    std::string variables;
    if (!settings.is_single_instance())
      variables = WithInstance(1).Expand("  set-var {mismatch_until} int(0)\n");
    for (const ProxyPlan::Stage& stage : plan.stages) {
      for (const auto& [name, value] : stage.variables)
        variables += fmt::format("  set-var-fmt {} '{}'\n", name, value);
    }
    return Expand(kGlobalTemplate, "config_hash"_a = config_hash, "threads"_a = settings.threads,
                  "admin_socket"_a = kAdminSocket, "variables"_a = variables,
                  "abort_count"_a = layout::kAbortCountVariable,
                  "abort_time"_a = layout::kAbortTimeVariable,
                  "unknown_abort_count"_a = layout::kUnknownAbortCount);
  }

  [[nodiscard]] std::string FormatGate(bool has_hook_filter) const {
    return Expand(
        kGateTemplate, "address"_a = FormatBindAddress(*settings.gate),
        "hook_filter"_a =
            has_hook_filter ? Expand(kHookFilterTemplate, "pattern"_a = kPatternPlaceholder) : "",
        "deadline_rules"_a = Expand(kGrpcDeadlineTemplate, "units_file"_a = kTimeoutUnitsFile),
        "log_rules"_a = FormatGateLogRules(), "selection_rules"_a = FormatSelectionRules());
  }

  // Returns a condition that holds unless a callee mismatch has closed the instance.
  [[nodiscard]] std::string FormatNoMismatchCondition() const {
    return settings.GetCalls().empty() ? "" : Expand("< date,sub({mismatch_until}) ge 0 >");
  }

  [[nodiscard]] std::string FormatSelectionRules() const {
    const auto expand_per_instance = [&](const char* text) {
      std::string rules;
      for (size_t index = 0; index < settings.instance_count(); ++index) {
        const ConfigFormatter formatter = WithInstance(index);
        rules += formatter.Expand(
            text,
            "selector_header"_a = formatter.GetHeaderVariable(layout::kSelectorHeaderVariable),
            "selector_entry"_a = formatter.GetName(layout::kSelectorEntryVariable),
            "no_mismatch"_a = formatter.FormatNoMismatchCondition(),
            "other_no_mismatch"_a = WithInstance(1 - index).FormatNoMismatchCondition());
      }
      return rules;
    };
    std::string rules = expand_per_instance(kSelectByHeaderTemplate);
    if (settings.is_single_instance()) return rules;
    rules += expand_per_instance(kSelectByEntryTemplate);
    if (!settings.GetCalls().empty()) rules += expand_per_instance(kSelectByMismatchTemplate);
    return rules + WithInstance(1).Expand(kSelectByShareTemplate,
                                          "full_share"_a = layout::kFullShare,
                                          "share"_a = layout::kShareVariable);
  }

  [[nodiscard]] std::string FormatGateBackends() const {
    // With two instances, the frontend does not know the version to log.
    const bool logs_version = !settings.access_log.empty() && !settings.is_single_instance();
    return Expand(kGateBackendsTemplate, "open"_a = GetName(layout::kGateOpenVariable),
                  "log_rules"_a = logs_version ? Expand(kGateLogTemplate) : "",
                  "connect_rules"_a =
                      Expand(kGateConnectTemplate, "refusal_server"_a = layout::kRefusalServer),
                  "count_rules"_a =
                      Expand(kGateCountTemplate, "keys_per_server"_a = layout::kCountKeysPerServer,
                             "buckets_file"_a = kLatencyBucketsFile,
                             "result_header"_a = kResultHeader, "error_result"_a = kErrorResult),
                  "checks"_a = ExpandPerDataset(kVersionCheckTemplate),
                  "completions"_a = ExpandPerDataset(kAppendVersionEntryTemplate),
                  "exact_servers"_a = FormatServers(GetName(layout::kExactVersionBackend)),
                  "checked_servers"_a = FormatServers(GetName(layout::kVersionCheckBackend)));
  }

  [[nodiscard]] std::string FormatGateLogRules() const {
    const std::string end_of_stream = Expand(kDeadlineLogFormat);
    if (settings.access_log.empty())
      return Expand(kNoAccessLogTemplate, "end_of_stream"_a = end_of_stream);
    return Expand(kAccessLogTemplate, "end_of_stream"_a = end_of_stream,
                  "server"_a = layout::kLocalServer) +
           (settings.is_single_instance() ? Expand(kGateLogTemplate) : "");
  }

  [[nodiscard]] std::string FormatGatewayLogRules() const {
    return Expand(kAccessLogTemplate, "end_of_stream"_a = "%B",
                  "server"_a = "%[var(txn.log_server)]") +
           Expand(kGatewayLogTemplate, "retry_backend"_a = layout::kRetryBackendPrefix);
  }

  [[nodiscard]] std::string FormatEndpoints(const EndpointSettings& endpoints) const {
    return Expand(kEndpointsTemplate, "address"_a = FormatBindAddress(endpoints.address),
                  "host_rewrite"_a = endpoints.is_loopback ? "" : kHostRewrite,
                  "ready"_a = layout::kReadyVariable, "ready_file"_a = kReadyFile,
                  "ready_backend"_a = layout::kReadyBackend,
                  "agent_backend"_a = layout::kAgentBackend,
                  "ready_servers"_a = FormatServers(layout::kReadyBackend),
                  "agent_servers"_a = FormatServers(layout::kAgentBackend));
  }

  // The rules that select a pool, both in a call's frontends and behind its retry backend.
  [[nodiscard]] std::string FormatPoolRules(size_t call_index) const {
    std::string rules = settings.is_single_instance() ? "" : FormatVersionPoolRules(call_index);
    // Selecting by nbsrv is cheaper per request than reading the backend's name from a variable.
    for (size_t size_class = 0; size_class < layout::kSizeClasses.size(); ++size_class) {
      rules += fmt::format("  use_backend {0} if < nbsrv({0}) gt 0 >\n",
                           layout::GetBackendName(call_index, layout::kMainPool, size_class));
    }
    // After SIGUSR1, nbsrv is 0 for every backend, although its servers still take requests.
    return rules + fmt::format("  use_backend %[var({})]\n",
                               layout::GetPoolBackendVariable(call_index, layout::kMainPool));
  }

  // Expands `text` for each dataset of each gate instance that uses this instance's call ports.
  [[nodiscard]] std::string ExpandPerCallingInstance(const char* text) const {
    std::string expanded;
    for (size_t index = 0; settings.gate && index < settings.instance_count(); ++index) {
      if (index == instance || !settings.has_process_per_instance())
        expanded += WithInstance(index).ExpandPerDataset(text);
    }
    return expanded;
  }

  [[nodiscard]] std::string FormatNodeRules() const {
    const std::string call_header = GetHeaderVariable(layout::kCallHeaderVariable);
    const bool is_single = settings.is_single_instance();
    const std::string refusal_rules =
        is_single ? "" : Expand(kMissingHeaderTemplate, "call_header"_a = call_header);
    return Expand(kNodeHeaderTemplate, "call_header"_a = call_header,
                  "refusal_rules"_a = refusal_rules) +
           (is_single ? "" : ExpandPerCallingInstance(kCallEntryTemplate));
  }

  [[nodiscard]] bool LogsCalls() const {
    return settings.is_gateway && !settings.access_log.empty();
  }

  [[nodiscard]] std::string FormatCallFrontend(size_t call_index,
                                               const std::string& service) const {
    const bool is_gateway = settings.is_gateway;
    return Expand(
        kCallFrontendTemplate, "service"_a = service, "call"_a = call_index,
        "frontend"_a = GetName(fmt::format("call{}", call_index)),
        "address"_a = FormatBindAddress(settings.GetCalls(instance).at(service)),
        "request_rules"_a = is_gateway ? FormatGatewayRules(call_index) : FormatNodeRules(),
        "log_rules"_a = LogsCalls() ? FormatGatewayLogRules() : "",
        "refusal_to_503"_a = is_gateway ? kRefusalTo503Rule : "",
        "pool_rules"_a = FormatPoolRules(call_index),
        "mismatch_rules"_a = ExpandPerCallingInstance(kCalleeMismatchTemplate),
        "retry_backend"_a = layout::kRetryBackendPrefix,
        "is_partial_pool"_a = layout::GetPartialPoolVariable(call_index),
        "if_unversioned"_a = is_gateway ? " < var(txn.unnamed) -m found >" : "");
  }

  [[nodiscard]] std::string FormatCall(size_t call_index, const std::string& service) const {
    std::string text = FormatCallFrontend(call_index, service);
    if (settings.has_process_per_instance())
      text += WithInstance(1).FormatCallFrontend(call_index, service);
    text += Expand(
        kCallRetryTemplate, "call"_a = call_index, "retry_backend"_a = layout::kRetryBackendPrefix,
        "server_header"_a = LogsCalls() ? kServerHeaderRule : "",
        "pool_rules"_a = FormatPoolRules(call_index),
        "fallback_backend"_a = layout::GetPoolBackendVariable(call_index, layout::kFallbackPool));
    for (int pool_index = layout::kMainPool; pool_index <= layout::kFallbackPool; ++pool_index) {
      const bool is_version_pool =
          pool_index != layout::kMainPool && pool_index != layout::kFallbackPool;
      if (is_version_pool && !settings.has_version_pools()) continue;
      for (const auto& [size_class, limits] : std::views::enumerate(layout::kSizeClasses)) {
        const std::string name = layout::GetBackendName(call_index, pool_index, size_class);
        text += Expand(kPoolTemplate, "name"_a = name, "retries"_a = limits.retries,
                       "connect_timeout"_a = limits.connect_timeout_seconds,
                       "retry_causes"_a = size_class == 0 ? "conn-failure" : "conn-failure 425",
                       "servers"_a = FormatServers(name));
      }
    }
    return text;
  }

  // Adds the placeholders that several templates share to `args`.
  template <typename... Args>
  std::string Expand(const char* text, Args&&... args) const {
    return fmt::format(
        fmt::runtime(text), "empty"_a = layout::kEmptyValue, "buffer_body"_a = kBodyBufferingRule,
        "sockets"_a = GetSocketDirectory(config_hash), "refusal_file"_a = kRefusalFile,
        "unavailable_file"_a = kUnavailableFile,
        "node_versions"_a = GetName(layout::kVersionHeaderVariable),
        "mismatch_until"_a = GetName(layout::kMismatchUntilVariable),
        "exact_backend"_a = GetName(layout::kExactVersionBackend),
        "checked_backend"_a = GetName(layout::kVersionCheckBackend),
        "unversioned_count"_a = layout::kUnversionedRequestCountVariable,
        "ring"_a = layout::kAccessLogRing, "missed_deadline"_a = layout::kMissedDeadlineVariable,
        "call_with_header"_a = layout::kCallWithHeaderVariable,
        "call_without_header"_a = layout::kCallWithoutHeaderVariable, std::forward<Args>(args)...);
  }

  std::string ExpandPerDataset(const char* text) const {
    std::string expanded;
    for (const auto& [i, dataset] : std::views::enumerate(settings.datasets)) {
      const std::string called_with_entry = GetName(fmt::format("txn.entry{}", i));
      const std::string if_called_with_entry =
          settings.is_single_instance() ? ""
                                        : fmt::format(" < var({}) -m found >", called_with_entry);
      expanded += Expand(text, "i"_a = i, "dataset"_a = dataset,
                         "entry"_a = layout::GetVersionEntryVariable(i, instance),
                         "called_with_entry"_a = called_with_entry,
                         "if_called_with_entry"_a = if_called_with_entry,
                         "required"_a = layout::GetHeaderRequiredVariable(i),
                         "observed"_a = layout::GetObserveOnlyVariable(i));
    }
    return expanded;
  }

  [[nodiscard]] std::string FormatVersionPoolRules(size_t call_index) const {
    std::string rules;
    for (int pool_index = 1; pool_index <= layout::kVersionPoolCount; ++pool_index) {
      rules += Expand(kVersionPoolTemplate,
                      "backend"_a = layout::GetPoolBackendVariable(call_index, pool_index),
                      "entry"_a = layout::GetPoolEntryVariable(call_index, pool_index));
    }
    return rules;
  }

  [[nodiscard]] std::string FormatGatewayRules(size_t call_index) const {
    return Expand(kGatewayHeaderTemplate,
                  "has_callers"_a = layout::GetHasCallersVariable(call_index)) +
           FormatVersionPoolRules(call_index) +
           Expand(kStaleRoutesTemplate, "serving_tag"_a = layout::kServingTag,
                  "backend"_a = layout::GetPoolBackendVariable(call_index, layout::kFallbackPool),
                  "routes_stale"_a = layout::GetRoutesStaleVariable(call_index));
  }

  [[nodiscard]] std::string FormatServers(const std::string& backend) const {
    std::string text;
    for (const ProxyPlan::Stage& stage : plan.stages) {
      for (const auto& [id, weight] : stage.GetServers(backend))
        text += fmt::format("  server {} {}\n", id.name, FormatServerOptions(id, weight));
    }
    return text;
  }

  const ProxySettings& settings;
  const ProxyPlan& plan;
  const std::string& config_hash;
  size_t instance = 0;  // Selects the per-instance names.
};

}  // namespace

std::string GetSocketDirectory(const std::string& config_hash) {
  // A socket path is limited to 107 bytes.
  return fmt::format("{}/{:.16}", kSocketsDirectory, config_hash);
}

std::map<std::string, std::string> GetAuxiliaryFiles() {
  return {
      // A service that cannot be reached has not seen the request, so that is a refusal too.
      {kRefusalFile,
       fmt::format("HTTP/1.1 {} Too Early\r\nContent-Length: 0\r\n\r\n", kRefusalStatus)},
      {kReadyFile,
       "HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nCache-Control: no-store\r\n"
       "Content-Length: 6\r\n\r\nready\n"},
      {kLatencyBucketsFile, FormatLatencyBuckets()},
      // In nanoseconds, by the last letter of grpc-timeout.
      {kTimeoutUnitsFile, "H 3600000000000\nM 60000000000\nS 1000000000\nm 1000000\nu 1000\nn 1\n"},
      // A gRPC client would read a 425 as UNKNOWN.
      {kUnavailableFile,
       "HTTP/1.1 200 OK\r\nContent-Type: application/grpc\r\nContent-Length: 0\r\n"
       "Grpc-Status: 14\r\nGrpc-Message: lockstep: no node admitted the call\r\n\r\n"}};
}

std::string FormatHaproxyConfig(const ProxySettings& settings, const ProxyPlan& plan,
                                const std::string& config_hash) {
  const ConfigFormatter formatter{settings, plan, config_hash};
  std::string text = formatter.FormatGlobal();
  if (!settings.access_log.empty()) text += formatter.Expand(kAccessLogRingTemplate);
  const std::string pattern = BuildAllowedTargetPattern(
      settings.hook_urls,
      settings.backend.transform([](const Address& address) { return address.port; }));
  if (settings.gate) text += formatter.FormatGate(!pattern.empty());
  for (size_t instance = 0; settings.gate && instance < settings.instance_count(); ++instance)
    text += formatter.WithInstance(instance).FormatGateBackends();
  if (settings.endpoints) text += formatter.FormatEndpoints(*settings.endpoints);
  for (const auto& [call_index, service] :
       settings.GetCalls() | std::views::keys | std::views::enumerate)
    text += formatter.FormatCall(call_index, service);
  std::ranges::replace(text, '<', '{');
  std::ranges::replace(text, '>', '}');
  if (const size_t index = text.find(kPatternPlaceholder); index != std::string::npos)
    text.replace(index, kPatternPlaceholder.size(), pattern);
  return text;
}

}  // namespace lockstep
