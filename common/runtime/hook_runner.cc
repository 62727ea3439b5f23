#include "common/runtime/hook_runner.h"

#include <cctype>

#include "common/base/error.h"
#include "common/runtime/url.h"

namespace lockstep {
namespace {

// Whether the label that includes `text[edge_index]` continues in `direction` (1 or -1).
bool IsLabelContinued(std::string_view text, size_t edge_index, int direction) {
  const auto is_alphanumeric = [&](size_t index) {
    return index < text.size() && std::isalnum(static_cast<unsigned char>(text[index])) != 0;
  };
  const size_t next = edge_index + direction;
  if (!is_alphanumeric(edge_index) || next >= text.size()) return false;
  // A label may contain a colon, but a colon before a match usually ends a key, as in "version:T1".
  const std::string_view separators = direction > 0 ? "._-+:" : "._-+";
  return is_alphanumeric(next) ||
         (separators.contains(text[next]) && is_alphanumeric(next + direction));
}

}  // namespace

bool ContainsLabel(std::string_view output, std::string_view expected) {
  for (size_t index = 0; (index = output.find(expected, index)) != std::string_view::npos;
       ++index) {
    if (!IsLabelContinued(output, index, -1) &&
        !IsLabelContinued(output, index + expected.size() - 1, 1))
      return true;
  }
  return false;
}

bool IsHttpUrl(std::string_view action) {
  return action.starts_with("http://") || action.starts_with("https://");
}

std::string ValidateHook(const std::string& action) {
  if (action.find_first_not_of(" \t\r\n") == std::string::npos) {
    ThrowInvalidInput("the hook is empty; leave it out if there is nothing to run");
  }
  if (IsHttpUrl(action)) CheckUrlStatus(Url(action).status());
  return action;
}

}  // namespace lockstep
