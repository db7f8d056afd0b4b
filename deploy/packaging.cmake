# What `cmake --install` and `cpack` deliver. There are two components, agent and collector.
include(GNUInstallDirs)
set(deploy ${CMAKE_CURRENT_LIST_DIR})

function(farstack_install_program name section component)
  install(TARGETS ${name} COMPONENT ${component})
  install(FILES ${deploy}/completion.bash RENAME ${name}
    DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions COMPONENT ${component})
  if(CMAKE_CROSSCOMPILING) # The page comes from running the program.
    return()
  endif()
  set(page ${CMAKE_BINARY_DIR}/man/${name}.${section})
  add_custom_command(OUTPUT ${page}.gz
    COMMAND ${CMAKE_COMMAND} -E make_directory ${CMAKE_BINARY_DIR}/man
    COMMAND bash ${deploy}/make-man-page $<TARGET_FILE:${name}> ${section} > ${page}
    COMMAND gzip -9nf ${page}
    DEPENDS ${name} ${deploy}/make-man-page VERBATIM)
  add_custom_target(${name}-man ALL DEPENDS ${page}.gz)
  install(FILES ${page}.gz DESTINATION ${CMAKE_INSTALL_MANDIR}/man${section} COMPONENT ${component})
endfunction()

function(farstack_install_daemon component description)
  set(package farstack-${component})
  set(doc_dir ${CMAKE_INSTALL_DATADIR}/doc/${package})
  farstack_install_program(${package} 8 ${component})
  install(FILES ${deploy}/systemd/${package}.service
    DESTINATION lib/systemd/system COMPONENT ${component})
  install(FILES ${deploy}/systemd/${component}.conf
    DESTINATION ${CMAKE_INSTALL_DATADIR}/farstack COMPONENT ${component})
  install(FILES LICENSE RENAME copyright DESTINATION ${doc_dir} COMPONENT ${component})
  install(DIRECTORY docs/ DESTINATION ${doc_dir} COMPONENT ${component})

  set(scripts)
  foreach(script postinst prerm postrm)
    configure_file(${deploy}/debian/${script}.in debian/${component}/${script} @ONLY)
    list(APPEND scripts ${CMAKE_BINARY_DIR}/debian/${component}/${script})
  endforeach()
  string(TOUPPER ${component} key)
  set(CPACK_DEBIAN_${key}_PACKAGE_CONTROL_EXTRA ${scripts} PARENT_SCOPE)
  set(CPACK_DEBIAN_${key}_DESCRIPTION ${description} PARENT_SCOPE)
endfunction()

farstack_install_daemon(agent "The agent samples a host and sends the samples to a collector.")
if(NOT FARSTACK_AGENT_ONLY)
  farstack_install_daemon(collector
    "The collector unwinds, names and stores samples; farstack reports on them.")
  farstack_install_program(farstack 1 collector)
  install(PROGRAMS ${deploy}/make-credentials
    DESTINATION ${CMAKE_INSTALL_DATADIR}/farstack COMPONENT collector)
  install(FILES ${deploy}/prometheus/alerts.yml
    DESTINATION ${CMAKE_INSTALL_DATADIR}/farstack/prometheus COMPONENT collector)
  install(DIRECTORY schema/examples
    DESTINATION ${CMAKE_INSTALL_DATADIR}/farstack COMPONENT collector)
  install(DIRECTORY schema/clickhouse/examples/
    DESTINATION ${CMAKE_INSTALL_DATADIR}/farstack/examples/clickhouse COMPONENT collector)
endif()

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "farstack developers <farstack@localhost>" CACHE STRING
  "The maintainer of the packages")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "profiler for whole Linux clusters")
set(CPACK_STRIP_FILES ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS # Whatever the umask is.
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION admin)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS passwd)
# libcurl is loaded at run time, so dpkg-shlibdeps does not find it.
set(CPACK_DEBIAN_COLLECTOR_PACKAGE_DEPENDS "passwd, libcurl4 (>= 7.87)")
# `farstack record` runs the agent.
set(CPACK_DEBIAN_COLLECTOR_PACKAGE_RECOMMENDS "farstack-agent, openssl, sqlite3")
include(CPack)
