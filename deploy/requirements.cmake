# Finds what the build needs, and reports all that is missing or too old in one message. It fills
# the lists shared_libraries, agent_libraries and collector_libraries. docs/platforms.md lists the
# same versions. Each check runs again at every configuration, so an upgrade is noticed.

# Notes a problem of `part`, which is shared, agent (which needs libraries only for BPF), static or
# collector.
function(farstack_lacks part text)
  set_property(GLOBAL APPEND PROPERTY farstack_${part}_problems "  - ${text}\n")
endfunction()

function(farstack_check_version part name found oldest)
  if(found STREQUAL "")
    farstack_lacks(${part} "${name} was not found")
  elseif(found VERSION_LESS oldest)
    farstack_lacks(${part} "${name} is too old: found ${found}, need ${oldest} or later")
  endif()
endfunction()

# Looks for a pkg-config module, and sets `version` to its version or to nothing.
function(farstack_find_module module)
  unset(${module}_FOUND CACHE)
  pkg_check_modules(${module} QUIET IMPORTED_TARGET ${module})
  set(version "${${module}_VERSION}" PARENT_SCOPE)
endfunction()

# Sets `numbers` to the list of what the preprocessor makes of some macros, or to nothing.
function(farstack_read_macros header macros)
  set(source ${CMAKE_BINARY_DIR}/CMakeFiles/macros.c)
  file(WRITE ${source} "#include <${header}>\nfarstack_macros ${macros}\n")
  separate_arguments(flags UNIX_COMMAND "${CMAKE_C_COMPILER_ARG1} ${CMAKE_C_FLAGS}")
  if(CMAKE_SYSROOT)
    list(APPEND flags --sysroot=${CMAKE_SYSROOT})
  endif()
  execute_process(COMMAND ${CMAKE_C_COMPILER} ${flags} -E -P ${source}
    OUTPUT_VARIABLE output ERROR_QUIET)
  string(REGEX MATCH "farstack_macros.*" output "${output}")
  string(REGEX MATCHALL "[0-9][0-9A-Fa-fx]*" found "${output}")
  set(numbers "${found}" PARENT_SCOPE)
endfunction()

# Sets `version` from a number that holds major, minor and patch in fields of `bits` bits. The
# lowest field starts at bit `shift`.
function(farstack_unpack_version number bits shift)
  set(fields)
  if(number)
    foreach(index 2 1 0)
      math(EXPR field "(${number} >> (${shift} + ${index} * ${bits})) & ((1 << ${bits}) - 1)")
      list(APPEND fields ${field})
    endforeach()
  endif()
  list(JOIN fields . joined)
  set(version "${joined}" PARENT_SCOPE)
endfunction()

# Links `part` with a pkg-config module. `name` is what people call it, and `package` is Debian's.
function(farstack_need part name package module oldest)
  farstack_find_module(${module})
  farstack_check_version(${part} "${name} (${package})" "${version}" ${oldest})
  if(NOT version)
    return()
  endif()
  if(FARSTACK_STATIC)
    set_property(TARGET PkgConfig::${module} PROPERTY INTERFACE_LINK_LIBRARIES
      ${${module}_STATIC_LDFLAGS})
    foreach(library IN LISTS ${module}_STATIC_LIBRARIES)
      farstack_need_archive(${library} ${${module}_STATIC_LIBRARY_DIRS})
    endforeach()
  endif()
  set(${part}_libraries ${${part}_libraries} PkgConfig::${module} PARENT_SCOPE)
endfunction()

function(farstack_need_archive library)
  find_library(ARCHIVE_${library} lib${library}.a HINTS ${ARGN})
  if(NOT ARCHIVE_${library})
    farstack_lacks(static "the static library lib${library}.a was not found")
  endif()
endfunction()

# The compiler, the C library and the kernel's headers.
if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
  farstack_check_version(shared GCC ${CMAKE_C_COMPILER_VERSION} 10)
  if(FARSTACK_BPF AND CMAKE_C_COMPILER_VERSION VERSION_GREATER_EQUAL 10)
    farstack_check_version(agent GCC ${CMAKE_C_COMPILER_VERSION} 11) # __builtin_thread_pointer
  endif()
elseif(CMAKE_C_COMPILER_ID STREQUAL "Clang")
  farstack_check_version(shared clang ${CMAKE_C_COMPILER_VERSION} 14)
endif()
farstack_read_macros(features.h "__GLIBC__ __GLIBC_MINOR__")
list(JOIN numbers . glibc_version)
farstack_check_version(shared "glibc (libc6-dev)" "${glibc_version}" 2.31) # SYS_pidfd_open
farstack_read_macros(linux/version.h LINUX_VERSION_CODE)
farstack_unpack_version("${numbers}" 8 0)
set(headers_version "${version}")
set(headers "the package of Linux headers (linux-libc-dev)")
farstack_check_version(shared ${headers} "${headers_version}" 5.10)
if(FARSTACK_STATIC) # Before 2.34, name lookup is in shared objects.
  farstack_check_version(static "glibc (libc6-dev)" "${glibc_version}" 2.34)
  farstack_need_archive(c)
endif()

farstack_find_module(msgpack-c) # Its name was msgpack before version 6.
if(version)
  farstack_need(shared msgpack-c libmsgpack-dev msgpack-c 3.1)
else()
  farstack_need(shared msgpack-c libmsgpack-dev msgpack 3.1)
endif()
foreach(module libevent_openssl libevent_pthreads libevent_core)
  farstack_need(shared ${module} libevent-dev ${module} 2.1.8)
endforeach()
farstack_need(shared "OpenSSL's libssl" libssl-dev libssl 1.1.1)
farstack_need(shared "OpenSSL's libcrypto" libssl-dev libcrypto 1.1.1)
farstack_need(shared zstd libzstd-dev libzstd 1.4)
farstack_need(shared xxHash libxxhash-dev libxxhash 0.8) # XXH3's values were not final before.
farstack_need(shared inih libinih-dev inih 0)

if(FARSTACK_BPF)
  farstack_need(agent libbpf libbpf-dev libbpf 1.0)
  set(BPF_INCLUDE_DIRS ${libbpf_INCLUDE_DIRS})
  find_program(BPF_CLANG NAMES clang clang-19 clang-18 clang-17 clang-16 clang-15 clang-14)
  execute_process(COMMAND ${BPF_CLANG} -target bpf -dumpversion
    OUTPUT_VARIABLE version OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  farstack_check_version(agent "clang (-DBPF_CLANG=PATH chooses one)" "${version}" 14)
endif()

if(NOT FARSTACK_AGENT_ONLY)
  # These are for posix_spawn_file_actions_addclosefrom_np, and for Landlock.
  farstack_check_version(collector "glibc (libc6-dev)" "${glibc_version}" 2.34)
  farstack_check_version(collector ${headers} "${headers_version}" 5.13)
  farstack_need(collector "OpenSSL's libcrypto" libssl-dev libcrypto 3.0)
  farstack_need(collector libevent_extra libevent-dev libevent_extra 2.1.8)
  farstack_need(collector libdw libdw-dev libdw 0.171)
  farstack_need(collector libelf libelf-dev libelf 0.171)
  farstack_need(collector liblzma liblzma-dev liblzma 5.0)
  # The schema uses unixepoch() and the operator ->>.
  farstack_need(collector SQLite libsqlite3-dev sqlite3 3.38)
  farstack_need(collector Jansson libjansson-dev jansson 2.11)
  farstack_need(collector libdeflate libdeflate-dev libdeflate 1.0)
  farstack_need(collector libseccomp libseccomp-dev libseccomp 2.5)
  farstack_need(collector Capstone libcapstone-dev capstone 4.0)
  farstack_need(collector PCRE2 libpcre2-dev libpcre2-8 10.32)
  farstack_need(collector protobuf-c libprotobuf-c-dev libprotobuf-c 1.3)
  find_program(PROTOC_C protoc-c)
  if(NOT PROTOC_C)
    farstack_lacks(collector "protoc-c (protobuf-c-compiler) was not found")
  endif()

  farstack_find_module(libcurl) # It is not linked; see collector/net/curl.h.
  farstack_check_version(collector "libcurl (libcurl4-openssl-dev)" "${version}" 7.87)

  find_library(IBERTY iberty)
  if(NOT IBERTY)
    farstack_lacks(collector "libiberty (libiberty-dev) was not found")
  endif()
  find_library(ZYDIS Zydis)
  set(numbers)
  if(ZYDIS)
    farstack_read_macros(Zydis/Zydis.h ZYDIS_VERSION)
    list(FILTER numbers INCLUDE REGEX "^0x")
  endif()
  farstack_unpack_version("${numbers}" 16 16)
  farstack_check_version(collector "Zydis (libzydis-dev)" "${version}" 4.0)
  list(APPEND collector_libraries ${IBERTY} ${ZYDIS})
endif()

set(report "")
function(farstack_report part heading remedy)
  get_property(problems GLOBAL PROPERTY farstack_${part}_problems)
  if(problems)
    list(REMOVE_DUPLICATES problems)
    list(JOIN problems "" problems)
    set(report "${report} ${heading}:\n${problems} ${remedy}\n\n" PARENT_SCOPE)
  endif()
endfunction()
farstack_report(shared "For every program"
  "Install or upgrade these, or use a static agent that was built elsewhere.")
farstack_report(agent "For the agent's BPF program"
  "Install or upgrade these, or pass -DFARSTACK_BPF=OFF and lose the functions of interpreters.")
farstack_report(static "For the static agent"
  "Build it on a system that has these, such as Debian 12. It then runs on this one.")
farstack_report(collector "For the collector and the farstack command"
  "Install or upgrade these, or pass -DFARSTACK_AGENT_ONLY=ON to build only the agent.")
if(report)
  message(FATAL_ERROR "farstack cannot be built with what is installed.\n${report}"
    " The names in brackets are Debian's packages, which deploy/install-deps installs.\n"
    " docs/platforms.md says what builds on which distribution.")
endif()
