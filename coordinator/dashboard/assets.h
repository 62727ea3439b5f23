// The dashboard's static files, which the build embeds in the executable.
#pragma once

#include <map>
#include <string_view>

namespace lockstep {

// File contents by URL path, such as "/index.html". embed.cmake generates the definition.
const std::map<std::string_view, std::string_view>& GetEmbeddedFiles();

}  // namespace lockstep
