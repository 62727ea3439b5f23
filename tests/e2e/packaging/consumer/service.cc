#include "sdk/routing/agent_link.h"

// Returns whether the gate of the node in `data_dir` admits a request with that version header.
const char* GetAdmissionResult(const char* data_dir, const char* version_header) {
  lockstep::AgentLink link(data_dir);
  return link.gate().Enter(version_header) ? "admitted" : "refused";
}
