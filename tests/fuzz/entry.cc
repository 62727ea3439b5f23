#include "tests/fuzz/input.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  lockstep::fuzz::FuzzOneInput({reinterpret_cast<const char*>(data), size});
  return 0;
}
