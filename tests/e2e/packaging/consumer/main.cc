// consumer DATA_DIR STAMP
#include <cstdio>

const char* GetAdmissionResult(const char* data_dir, const char* version_header);

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  std::puts(GetAdmissionResult(argv[1], argv[2]));
}
