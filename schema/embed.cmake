# Builds text files into the collector, each set as a NULL-terminated array of strings:
#   const char *const schema_migrations[]   schema/NNNN-*.sql, in order
#   const char *const schema_examples[]     schema/examples/*.sql, each after its name
#   const char *const clickhouse_migrations[]  schema/clickhouse/NNNN-*.sql, in order
#   const char *const clickhouse_examples[]    schema/clickhouse/examples/*.sql, likewise named

# farstack_embed_text(ARRAY PATTERN [NAMED])
function(farstack_embed_text array pattern)
  file(GLOB paths CONFIGURE_DEPENDS ${pattern})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${paths})
  set(entries "")
  foreach(path IN LISTS paths)
    if("NAMED" IN_LIST ARGN)
      get_filename_component(name ${path} NAME_WE)
      string(APPEND entries "    \"${name}\",\n")
    endif()
    file(READ ${path} hex HEX)
    string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${hex}")
    string(APPEND entries "    \"${escaped}\",\n")
  endforeach()
  set(source ${CMAKE_BINARY_DIR}/generated/${array}.c)
  file(CONFIGURE OUTPUT ${source}
    CONTENT "const char *const @array@[] = {\n@entries@    0,\n};\n" @ONLY)
  target_sources(farstack_collector PRIVATE ${source})
endfunction()

farstack_embed_text(schema_migrations ${CMAKE_CURRENT_LIST_DIR}/[0-9]*.sql)
farstack_embed_text(schema_examples ${CMAKE_CURRENT_LIST_DIR}/examples/*.sql NAMED)
farstack_embed_text(clickhouse_migrations ${CMAKE_CURRENT_LIST_DIR}/clickhouse/[0-9]*.sql)
farstack_embed_text(clickhouse_examples ${CMAKE_CURRENT_LIST_DIR}/clickhouse/examples/*.sql NAMED)
