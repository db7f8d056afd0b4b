# Embeds SQL files in the collector. Each set of files becomes a NULL-terminated array of strings:
#   schema_tables          schema/tables.sql
#   schema_version_1       schema/version-1.sql
#   schema_views           schema/views.sql
#   schema_examples        schema/examples/*.sql, each preceded by its name
#   clickhouse_migrations  schema/clickhouse/NNNN-*.sql, in order
#   clickhouse_examples    schema/clickhouse/examples/*.sql, each preceded by its name

# farstack_embed_text(ARRAY PATTERN [NAMED]) defines ARRAY with the text of the files that match
# PATTERN. With NAMED, each text is preceded by the file's name without its extension.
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

farstack_embed_text(schema_tables ${CMAKE_CURRENT_LIST_DIR}/tables.sql)
farstack_embed_text(schema_version_1 ${CMAKE_CURRENT_LIST_DIR}/version-1.sql)
farstack_embed_text(schema_views ${CMAKE_CURRENT_LIST_DIR}/views.sql)
farstack_embed_text(schema_examples ${CMAKE_CURRENT_LIST_DIR}/examples/*.sql NAMED)
farstack_embed_text(clickhouse_migrations ${CMAKE_CURRENT_LIST_DIR}/clickhouse/[0-9]*.sql)
farstack_embed_text(clickhouse_examples ${CMAKE_CURRENT_LIST_DIR}/clickhouse/examples/*.sql NAMED)
