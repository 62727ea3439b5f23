// The client side: sends a query to the node that the router selects.
#pragma once

#include <string>

#include "sdk/routing/router.h"

namespace search {

struct Reply {
  int status = 200;
  std::string body;
  std::string stamp;  // The Lockstep-Version that a callee replied with.
};

// Sends GET /search?q=QUERY, and tries the next node after a refusal or a failed connection. If no
// node is left, returns a 503 that describes the last attempt.
Reply SendQuery(lockstep::Call call, const std::string& query);

}  // namespace search
