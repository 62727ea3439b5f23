// The members of a stored JSON object that this program does not know.
#pragma once

#include <memory>
#include <string>

namespace lockstep {

// A struct that is read, modified and written back has a member `unknown` of this type, so that an
// older program preserves the fields that a newer one has added. It is copied and moved with the
// struct. All instances compare equal, so it never causes a write.
struct UnknownFields {
  std::shared_ptr<const std::string> json;  // An object, or null if there are none.

  bool operator==(const UnknownFields& /*other*/) const { return true; }
};

}  // namespace lockstep
