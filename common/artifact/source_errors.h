// The failures of reading a source that callers handle differently from a plain Error.
#pragma once

#include "common/base/error.h"

namespace lockstep {

// The file does not exist, or may not: S3 returns 403 for a missing key without list permission.
struct NotFoundError : Error {
  using Error::Error;
};

// The file may exist, but reading it needs a password or a permission.
struct UnauthorizedError : NotFoundError {
  using NotFoundError::NotFoundError;
};

// The server cannot serve the requested range, and ReadSpan::needs_range is set.
struct RangeUnsupportedError : Error {
  using Error::Error;
};

}  // namespace lockstep
