cmake_minimum_required(VERSION 3.18)
project(farstack VERSION 0.1.0 LANGUAGES C)

option(FARSTACK_AGENT_ONLY "Build only farstack-agent" OFF)
option(FARSTACK_TESTS "Build the unit tests, test tools and benchmarks" OFF)
option(FARSTACK_WERROR "Treat warnings as errors" OFF)
option(FARSTACK_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(FARSTACK_SANITIZE_THREADS "Build with ThreadSanitizer" OFF)
option(FARSTACK_FUZZ "Build the libFuzzer targets; needs clang" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()
set(CMAKE_C_FLAGS_RELWITHDEBINFO "-O2 -g") # Assertions stay on.
set(CMAKE_C_STANDARD 11)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)

add_compile_definitions(_GNU_SOURCE _FILE_OFFSET_BITS=64 FARSTACK_VERSION="${PROJECT_VERSION}")
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers -fstack-protector-strong)
add_link_options(LINKER:--as-needed)
include_directories(${CMAKE_SOURCE_DIR})
if(FARSTACK_WERROR)
  add_compile_options(-Werror)
endif()
if(FARSTACK_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()
if(FARSTACK_SANITIZE OR FARSTACK_FUZZ)
  add_compile_options(-O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()
if(FARSTACK_SANITIZE_THREADS)
  add_compile_options(-O1 -fsanitize=thread)
  add_link_options(-fsanitize=thread)
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_search_module(MSGPACK REQUIRED IMPORTED_TARGET msgpack-c msgpack)
pkg_check_modules(SHARED_LIBS REQUIRED IMPORTED_TARGET
  libevent_core libevent_pthreads libevent_openssl libssl libcrypto libzstd libxxhash inih)

# Builds a library from every source file under a folder, except each program's main.c and BPF.
function(farstack_library folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.c)
  list(FILTER sources EXCLUDE REGEX "(/main|\\.bpf)\\.c$")
  add_library(farstack_${folder} STATIC ${sources})
  target_link_libraries(farstack_${folder} PUBLIC ${ARGN})
endfunction()

function(farstack_program name main library)
  add_executable(${name} ${main})
  target_link_libraries(${name} PRIVATE ${library})
endfunction()

farstack_library(shared PkgConfig::MSGPACK PkgConfig::SHARED_LIBS Threads::Threads)
pkg_check_modules(BPF REQUIRED IMPORTED_TARGET libbpf>=1.0)
farstack_library(agent farstack_shared PkgConfig::BPF)
include(agent/runtimes/walker/compile.cmake)
farstack_program(farstack-agent agent/main/main.c farstack_agent)

if(NOT FARSTACK_AGENT_ONLY)
  pkg_check_modules(COLLECTOR_LIBS REQUIRED IMPORTED_TARGET
    libevent_extra libdw libelf liblzma sqlite3 libcrypto jansson libdeflate libseccomp
    libpcre2-8>=10.32)
  pkg_check_modules(CURL REQUIRED libcurl>=7.87) # Not linked; see collector/net/curl.h.
  find_library(IBERTY iberty REQUIRED)
  find_library(ZYDIS Zydis REQUIRED)
  farstack_library(collector farstack_shared PkgConfig::COLLECTOR_LIBS ${IBERTY} ${ZYDIS} m
    ${CMAKE_DL_LIBS})
  target_include_directories(farstack_collector PUBLIC ${CURL_INCLUDE_DIRS})
  include(schema/embed.cmake)
  include(collector/query/export/generate.cmake)
  include(collector/web/embed.cmake)
  farstack_program(farstack-collector collector/daemon/main.c farstack_collector)
  farstack_program(farstack collector/cli/main.c farstack_collector)
endif()

include(deploy/packaging.cmake)

if(FARSTACK_TESTS OR FARSTACK_FUZZ)
  add_subdirectory(tests)
endif()
