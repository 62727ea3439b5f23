#include "common/http/metrics.h"

#include <prometheus/text_serializer.h>

#include <algorithm>

namespace lockstep {

Metrics::Metrics(const std::string& program, bool zookeeper_connected) {
  AddGauge("lockstep_build_info", "The program and its version.",
           {{"program", program}, {"version", LOCKSTEP_VERSION}}, 1);
  AddGauge("lockstep_zookeeper_connected", "Whether the daemon is connected to ZooKeeper.", {},
           zookeeper_connected);
}

prometheus::ClientMetric& Metrics::AddMetric(const std::string& name, const char* help,
                                             prometheus::MetricType type, Labels labels) {
  auto family = std::ranges::find(families_, name, &prometheus::MetricFamily::name);
  if (family == families_.end()) {
    family = families_.insert(family, {name, help, type});
  }
  prometheus::ClientMetric& metric = family->metric.emplace_back();
  metric.label = std::move(labels);
  return metric;
}

HttpResponse Metrics::ToResponse() const {
  return {200, prometheus::TextSerializer().Serialize(families_),
          "text/plain; version=0.0.4; charset=utf-8"};
}

}  // namespace lockstep
