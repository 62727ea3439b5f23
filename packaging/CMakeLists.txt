# What `cmake --install` and `cpack` deliver. Each component is named after its Debian package.
set(share "${CMAKE_INSTALL_DATADIR}/lockstep")

# Builds all that is installed, and no test or example.
add_custom_target(installed_targets ALL)

# Installs a program with its man page, completion, systemd unit and maintainer scripts. The scripts
# restart or stop the units that match UNITS, and create the directory SETTINGS.
function(install_daemon PACKAGE unit UNITS SETTINGS)
  set(page "${CMAKE_CURRENT_BINARY_DIR}/${PACKAGE}.1.gz")
  add_custom_command(OUTPUT "${page}"
    COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/man/generate.sh" "$<TARGET_FILE:${PACKAGE}>" "${page}"
    DEPENDS ${PACKAGE} man/generate.sh man/help_to_roff.awk man/${PACKAGE}.roff VERBATIM)
  add_custom_target(${PACKAGE}-man DEPENDS "${page}")
  add_dependencies(installed_targets ${PACKAGE}-man)

  set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME ${PACKAGE})
  install(TARGETS ${PACKAGE})
  install(FILES "${page}" DESTINATION "${CMAKE_INSTALL_MANDIR}/man1")
  install(FILES completion/lockstep.bash RENAME ${PACKAGE}
    DESTINATION "${CMAKE_INSTALL_DATADIR}/bash-completion/completions")
  install(FILES systemd/${unit} DESTINATION lib/systemd/system)

  foreach(script postinst prerm postrm)
    configure_file(debian/${script} ${PACKAGE}/${script} @ONLY)
    list(APPEND scripts "${CMAKE_CURRENT_BINARY_DIR}/${PACKAGE}/${script}")
  endforeach()
  string(TOUPPER ${PACKAGE} component)
  set(CPACK_DEBIAN_${component}_PACKAGE_CONTROL_EXTRA ${scripts} PARENT_SCOPE)
endfunction()

if(LOCKSTEP_PROGRAMS)
  install_daemon(lockstep lockstep.service lockstep.service /etc/lockstep)
  set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME lockstep)
  install(FILES examples/coordinator.env examples/spec.json DESTINATION "${share}/examples")
  install(FILES schemas/spec.schema.json DESTINATION "${share}/schemas")
  install(DIRECTORY prometheus DESTINATION "${share}" FILES_MATCHING PATTERN *.rules.yml)
  install(FILES ../README.md ../CHANGELOG.md DESTINATION "${CMAKE_INSTALL_DATADIR}/doc/lockstep")
  install(DIRECTORY ../docs DESTINATION "${CMAKE_INSTALL_DATADIR}/doc/lockstep")
  install(FILES ../sdk/cache/README.md
    DESTINATION "${CMAKE_INSTALL_DATADIR}/doc/lockstep/sdk/cache")

  install_daemon(lockstep-agent lockstep-agent@.service lockstep-agent@*.service /etc/lockstep/agents)
  set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME lockstep-agent)
  install(FILES examples/agent.json examples/gateway.json DESTINATION "${share}/examples")
  install(FILES schemas/agent.schema.json DESTINATION "${share}/schemas")
endif()

include(sdk/Install.cmake)
include(debian/Packages.cmake)
