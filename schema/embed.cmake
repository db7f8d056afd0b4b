# Builds schema/NNNN-*.sql into the collector, in order, as a NULL-terminated array of strings:
#   const char *const schema_migrations[]
file(GLOB migrations CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/[0-9]*.sql)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${migrations})
set(entries "")
foreach(migration IN LISTS migrations)
  file(READ ${migration} hex HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${hex}")
  string(APPEND entries "    \"${escaped}\",\n")
endforeach()
file(CONFIGURE OUTPUT ${CMAKE_BINARY_DIR}/generated/migrations.c
  CONTENT "const char *const schema_migrations[] = {\n@entries@    0,\n};\n" @ONLY)
target_sources(farstack_collector PRIVATE ${CMAKE_BINARY_DIR}/generated/migrations.c)
