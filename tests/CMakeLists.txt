pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# Each C file in the folder becomes a program in build/OUTPUT, named after its path.
function(farstack_test_programs folder output)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${folder}/*.c)
  foreach(source IN LISTS sources)
    string(REGEX REPLACE "^[^/]*/(.*)\\.c$" "\\1" name ${source})
    string(REPLACE "/" "_" name ${name})
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE ${ARGN})
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/${output})
  endforeach()
endfunction()

farstack_test_programs(unit/shared unit farstack_shared PkgConfig::CMOCKA)
farstack_test_programs(unit/agent unit farstack_agent PkgConfig::CMOCKA)
farstack_test_programs(unit/collector unit farstack_collector PkgConfig::CMOCKA)
farstack_test_programs(tools tools farstack_agent farstack_collector)
farstack_test_programs(bench bench farstack_collector)
