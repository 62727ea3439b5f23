// The agent's work in one dataset, as a node or as a gateway. The Agent owns one for each dataset
// and calls it on its loop only.
#pragma once

#include "agent/membership/registration.h"

namespace lockstep {

// /ready passes if some dataset is kReady and none is kNotReady.
enum class Readiness { kReady, kNotReady, kIgnored };

class DatasetAgent {
 public:
  virtual ~DatasetAgent() = default;

  // The steps of a pass, in order. ReadFromMirror() throws if another agent has this node name.
  virtual void ReadFromMirror() = 0;
  virtual void Advance() {}
  virtual void WriteChanges() = 0;

  // Starts to leave the fleet: the agent closes, and then deregisters.
  virtual void Leave() = 0;
  [[nodiscard]] virtual bool is_closed() const = 0;
  [[nodiscard]] virtual bool is_deregistered() const = 0;

  [[nodiscard]] virtual Readiness GetReadiness() const = 0;
  [[nodiscard]] virtual const Registration& registration() const = 0;
};

}  // namespace lockstep
