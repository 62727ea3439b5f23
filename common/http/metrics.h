// Builds the Prometheus response for one scrape. Callers compute each value from the current state,
// so no metric is stale.
#pragma once

#include <prometheus/metric_family.h>

#include <string>
#include <vector>

#include "common/http/server.h"

namespace lockstep {

class Metrics {
 public:
  using Labels = std::vector<prometheus::ClientMetric::Label>;

  // Adds the metrics that both daemons report.
  Metrics(const std::string& program, bool zookeeper_connected);

  template <typename Number>
  void AddGauge(const std::string& name, const char* help, Labels labels, Number value) {
    AddMetric(name, help, prometheus::MetricType::Gauge, std::move(labels)).gauge.value =
        static_cast<double>(value);
  }

  void AddCounter(const std::string& name, const char* help, Labels labels, uint64_t value) {
    AddMetric(name, help, prometheus::MetricType::Counter, std::move(labels)).counter.value =
        static_cast<double>(value);
  }

  // The caller fills in the result, which is valid until the next metric is added.
  prometheus::ClientMetric::Histogram& AddHistogram(const std::string& name, const char* help,
                                                    Labels labels) {
    return AddMetric(name, help, prometheus::MetricType::Histogram, std::move(labels)).histogram;
  }

  [[nodiscard]] HttpResponse ToResponse() const;

 private:
  prometheus::ClientMetric& AddMetric(const std::string& name, const char* help,
                                      prometheus::MetricType type, Labels labels);

  std::vector<prometheus::MetricFamily> families_;
};

}  // namespace lockstep
