// Generated from spec.toml by packaging/schemas/generate.py. Do not edit.
constexpr Setting<CanaryStep> kStepSettings[] = {
    {.key = "to", .read = [](auto& target, const UserJson& value) { target.to = value.ParseWith(ParseNodeCount); }, .is_required = true},
    {.key = "hold", .read = [](auto& target, const UserJson& value) { target.hold = value.ParseWith(std::bind_back(ParseDurationOrKeyword, "manual")); }, .is_required = true},
    {.key = "traffic", .read = [](auto& target, const UserJson& value) { target.traffic = value.ParseWith(ParsePercent); }},
};
constexpr Setting<AnalysisSettings> kAnalysisSettings[] = {
    {.key = "max_error_ratio", .read = [](auto& target, const UserJson& value) { target.max_error_ratio = value.ParseWith(std::bind_back(ParseRatio, 1, 1000)); }, .default_json = "2"},
    {.key = "max_latency_ratio", .read = [](auto& target, const UserJson& value) { target.max_latency_ratio = value.ParseWith(std::bind_back(ParseRatio, 1, 1000)); }, .default_json = "3"},
    {.key = "min_requests", .read = [](auto& target, const UserJson& value) { target.min_requests = value.ParseWith(std::bind_back(ParseInteger, 1, 1000000)); }, .default_json = "300"},
    {.key = "max_wait", .read = [](auto& target, const UserJson& value) { target.max_wait = value.ParseWith(ParseDuration); }, .default_json = "\"15s\""},
    {.key = "warm_up", .read = [](auto& target, const UserJson& value) { target.warm_up = value.ParseWith(ParseDuration); }, .default_json = "\"10s\""},
    {.key = "on_inconclusive", .read = [](auto& target, const UserJson& value) { target.hold_if_inconclusive = ReadChoice<decltype(target.hold_if_inconclusive)>(value, {"continue", "hold"}); }, .default_json = "\"continue\""},
};
static_assert(kMaxAnalysisRatio == 1000);
static_assert(kMaxAnalysisRatio == 1000);
static_assert(kMaxMinRequests == 1000000);
constexpr Setting<SizeChangeLimits> kSizeChangeSettings[] = {
    {.key = "shrink", .read = [](auto& target, const UserJson& value) { target.shrink = value.ParseWith(std::bind_back(ParsePercentAsRatio, 100)); }, .default_json = "\"50%\""},
    {.key = "growth", .read = [](auto& target, const UserJson& value) { target.growth = value.ParseWith(std::bind_back(ParsePercentAsRatio, kMaxGrowthPercent)); }, .default_json = "\"100%\""},
};
constexpr Setting<UnexpandedService> kServiceSettings[] = {
    {.key = "calls", .read = [](auto& target, const UserJson& value) { target.calls = ReadCallees(value); }, .default_json = "[]"},
    {.key = "max_parallel", .read = [](auto& target, const UserJson& value) { target.max_parallel = value.ParseWith(ParseNodeCount); }, .default_json = "1"},
    {.key = "shards", .read = [](auto& target, const UserJson& value) { target.shard_count = value.ParseWith(std::bind_back(ParseInteger, 1, 256)); }},
    {.key = "swap", .read = [](auto& target, const UserJson& value) { target.blue_green = ReadChoice<decltype(target.blue_green)>(value, {"drain", "blue-green"}); }},
    {.key = "protocol", .read = [](auto& target, const UserJson& value) { target.protocol = ReadChoice<decltype(target.protocol)>(value, {"http", "grpc"}); }, .default_json = "\"http\""},
    {.key = "data", .read = [](auto& target, const UserJson& value) { target.has_data = value.GetBool(); }, .default_json = "true"},
};
static_assert(kMaxShards == 256);
constexpr Setting<UnexpandedSpec> kSpecSettings[] = {
    {.key = "dataset", .read = [](auto& target, const UserJson& value) { target.dataset = value.ParseWith(CheckDatasetName); }, .is_required = true},
    {.key = "services", .read = [](auto& target, const UserJson& value) { ReadServices(value, kServiceSettings, target); }, .is_required = true},
    {.key = "min_capacity", .read = [](auto& target, const UserJson& value) { target.min_capacity = value.ParseWith(ParsePercent); }, .default_json = "\"50%\""},
    {.key = "withdraw_timeout", .read = [](auto& target, const UserJson& value) { target.withdraw_timeout = value.ParseWith(ParseDuration); }, .default_json = "\"10s\""},
    {.key = "drain_timeout", .read = [](auto& target, const UserJson& value) { target.drain_timeout = value.ParseWith(ParsePositiveDuration); }, .default_json = "\"1m\""},
    {.key = "swap_timeout", .read = [](auto& target, const UserJson& value) { target.swap_timeout = value.ParseWith(ParsePositiveDuration); }, .default_json = "\"10m\""},
    {.key = "absent_grace", .read = [](auto& target, const UserJson& value) { target.absent_grace = value.ParseWith(ParseDuration); }, .default_json = "\"30s\""},
    {.key = "drain_delay", .read = [](auto& target, const UserJson& value) { target.drain_delay = value.ParseWith(ParseDuration); }, .default_json = "\"0s\""},
    {.key = "swap", .read = [](auto& target, const UserJson& value) { target.swap_mode = ReadChoice<decltype(target.swap_mode)>(value, {"drain", "hot", "blue-green"}); }, .default_json = "\"drain\""},
    {.key = "retain_previous", .read = [](auto& target, const UserJson& value) { target.retain_previous = value.ParseWith(ParseDuration); }, .default_json = "\"10m\""},
    {.key = "gate", .read = [](auto& target, const UserJson& value) { target.observe_only = ReadChoice<decltype(target.observe_only)>(value, {"enforce", "observe"}); }, .default_json = "\"enforce\""},
    {.key = "cut_streams", .read = [](auto& target, const UserJson& value) { target.cut_streams = value.GetBool(); }, .default_json = "true"},
    {.key = "steps", .read = [](auto& target, const UserJson& value) { target.steps = ReadSteps(value, kStepSettings, 20); }, .default_json = "[]"},
    {.key = "max_failures", .read = [](auto& target, const UserJson& value) { target.max_failures = value.ParseWith(ParseMaxFailures); }, .default_json = "0"},
    {.key = "on_failure", .read = [](auto& target, const UserJson& value) { target.pause_on_failure = ReadChoice<decltype(target.pause_on_failure)>(value, {"rollback", "pause"}); }},
    {.key = "fetch_timeout", .read = [](auto& target, const UserJson& value) { target.fetch_timeout = value.ParseWith(ParsePositiveDuration); }, .default_json = "\"1h\""},
    {.key = "forget_after", .read = [](auto& target, const UserJson& value) { target.forget_after = value.ParseWith(std::bind_back(ParseDurationOrKeyword, "never")); }, .default_json = "\"1h\""},
    {.key = "windows", .read = [](auto& target, const UserJson& value) { target.windows = ReadWindows(value, 50); }},
    {.key = "order", .read = [](auto& target, const UserJson& value) { target.queue_order = ReadChoice<decltype(target.queue_order)>(value, {"coordinated", "queue"}); }, .default_json = "\"coordinated\""},
    {.key = "lock", .read = [](auto& target, const UserJson& value) { target.exclusive_lock = ReadChoice<decltype(target.exclusive_lock)>(value, {"sequential", "exclusive"}); }, .default_json = "\"sequential\""},
    {.key = "keep", .read = [](auto& target, const UserJson& value) { target.kept_version_count = value.ParseWith(std::bind_back(ParseInteger, 1, 50)); }, .default_json = "2"},
    {.key = "max_fetching", .read = [](auto& target, const UserJson& value) { target.max_fetching = value.ParseWith(ParseNodeCount); }},
    {.key = "subset", .read = [](auto& target, const UserJson& value) { target.subset_size = value.ParseWith(std::bind_back(ParseInteger, 1, 100000)); }, .default_json = "256"},
    {.key = "abort_grace", .read = [](auto& target, const UserJson& value) { target.abort_grace = value.ParseWith(ParseDuration); }},
    {.key = "analysis", .read = [](auto& target, const UserJson& value) { target.analysis = ReadObjectOrBool<AnalysisSettings>(value, kAnalysisSettings); }, .default_json = "true"},
    {.key = "max_size_change", .read = [](auto& target, const UserJson& value) { target.max_size_change = ReadObjectOrBool<SizeChangeLimits>(value, kSizeChangeSettings); }, .default_json = "true"},
};
static_assert(kMaxNodes == 100000);
