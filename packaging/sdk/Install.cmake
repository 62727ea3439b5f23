# The SDK, for find_package(Lockstep).
include(CMakePackageConfigHelpers)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME liblockstep-dev)
set(header_directory "${CMAKE_INSTALL_INCLUDEDIR}/lockstep")
set(package_directory "${CMAKE_INSTALL_LIBDIR}/cmake/Lockstep")

get_property(libraries GLOBAL PROPERTY LOCKSTEP_SDK_LIBRARIES)
add_dependencies(installed_targets ${libraries})
install(TARGETS ${libraries} EXPORT LockstepTargets INCLUDES DESTINATION "${header_directory}")
install(EXPORT LockstepTargets NAMESPACE Lockstep:: DESTINATION "${package_directory}")

install(FILES ../common/base/error.h ../common/base/units.h
  DESTINATION "${header_directory}/common/base")
install(FILES ../common/routing/names.h ../common/routing/routing_config.h
  ../common/routing/request_counts.h ../common/routing/version_header.h
  DESTINATION "${header_directory}/common/routing")
install(DIRECTORY ../sdk/routing DESTINATION "${header_directory}/sdk" FILES_MATCHING PATTERN *.h)
if(LOCKSTEP_CACHE)
  # The other headers are internal, and include the client libraries' headers.
  install(DIRECTORY ../sdk/cache DESTINATION "${header_directory}/sdk" FILES_MATCHING
    REGEX "/cache/([a-z_]+|core/entry|redis/redis|memcached/memcached|mysql/mysql|mongodb/mongodb)\\.h$"
    PATTERN net EXCLUDE)
endif()

write_basic_package_version_file(LockstepConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES sdk/LockstepConfig.cmake "${CMAKE_CURRENT_BINARY_DIR}/LockstepConfigVersion.cmake"
  DESTINATION "${package_directory}")
