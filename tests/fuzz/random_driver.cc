// Replaces libFuzzer in an ordinary build, with seeded random inputs.
#include <random>

#include "tests/fuzz/input.h"

int main() {
  std::mt19937 random(1);
  for (int run = 0; run < 3000; ++run) {
    std::string input(random() % 40, '\0');
    for (char& byte : input) byte = static_cast<char>(random());
    lockstep::fuzz::FuzzOneInput(input);
  }
}
