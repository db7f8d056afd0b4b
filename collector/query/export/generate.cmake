# Generates the sources that the exports need: pprof's encoder, and the array svg_scripts.
# protoc-c runs while configuring, so that linters and editors find its header before any build.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/pprof.proto)
file(MAKE_DIRECTORY ${CMAKE_BINARY_DIR}/generated)
execute_process(COMMAND ${PROTOC_C} --c_out=${CMAKE_BINARY_DIR}/generated pprof.proto
  WORKING_DIRECTORY ${CMAKE_CURRENT_LIST_DIR} RESULT_VARIABLE status)
if(NOT status EQUAL 0)
  message(FATAL_ERROR "${PROTOC_C} could not compile pprof.proto: ${status}")
endif()
target_sources(farstack_collector PRIVATE ${CMAKE_BINARY_DIR}/generated/pprof.pb-c.c)
target_include_directories(farstack_collector SYSTEM PRIVATE ${CMAKE_BINARY_DIR}/generated)

# The SVG's script shares these files with the web page, so that both name and search alike.
set(svg_sources core/names.js core/pattern.js flame/search.js flame/tree.js)
list(TRANSFORM svg_sources PREPEND ${CMAKE_SOURCE_DIR}/collector/web/)
farstack_embed_text(svg_scripts "${svg_sources};${CMAKE_CURRENT_LIST_DIR}/svg.js")
