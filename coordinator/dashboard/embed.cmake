# Writes embedded_page.cc, which defines GetEmbeddedFiles(). It runs at configure time, so that
# clang-tidy finds every source without a build. `#embed` is not used because Debian's ccache does
# not track the embedded files.
file(GLOB page_files CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/page/*")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page_files})

set(entries "")
foreach(path IN LISTS page_files)
  cmake_path(GET path FILENAME name)
  file(READ "${path}" digits HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${digits}")
  string(APPEND entries "      {\"/${name}\", \"${escaped}\"},\n")
endforeach()

file(CONFIGURE OUTPUT embedded_page.cc @ONLY CONTENT [[#include "coordinator/dashboard/assets.h"

const std::map<std::string_view, std::string_view>& lockstep::GetEmbeddedFiles() {
  static const std::map<std::string_view, std::string_view> files{
@entries@  };
  return files;
}
]])
