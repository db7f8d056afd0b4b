# Compiles the BPF programs, which objects.c embeds. They are the same for every architecture.
file(GLOB_RECURSE runtime_headers CONFIGURE_DEPENDS agent/runtimes/*.h)
set(bpf_flags -target bpf -mcpu=v2 -ffreestanding -O2 -g -Wall -Wextra -I${CMAKE_SOURCE_DIR})
if(FARSTACK_WERROR)
  list(APPEND bpf_flags -Werror)
endif()
# For <asm/types.h> and libbpf's headers, which clang does not look for when it targets BPF.
foreach(dir IN LISTS BPF_INCLUDE_DIRS CMAKE_C_IMPLICIT_INCLUDE_DIRECTORIES)
  list(APPEND bpf_flags -idirafter ${dir})
endforeach()

set(close_loops ${CMAKE_CURRENT_LIST_DIR}/close_loops.sed)
set(bpf_dir ${CMAKE_BINARY_DIR}/bpf)
file(MAKE_DIRECTORY ${bpf_dir})
foreach(name peek walker)
  set(source ${CMAKE_CURRENT_LIST_DIR}/${name}.bpf.c)
  add_custom_command(OUTPUT ${bpf_dir}/${name}.bpf.o
    COMMAND ${BPF_CLANG} ${bpf_flags} -S ${source} -o ${bpf_dir}/${name}.s
    COMMAND sed -E -i -f ${close_loops} ${bpf_dir}/${name}.s
    COMMAND ${BPF_CLANG} -target bpf -mcpu=v2 -c ${bpf_dir}/${name}.s -o ${bpf_dir}/${name}.bpf.o
    DEPENDS ${source} ${close_loops} ${runtime_headers} VERBATIM)
  list(APPEND bpf_objects ${bpf_dir}/${name}.bpf.o)
endforeach()
set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/objects.c PROPERTIES
  OBJECT_DEPENDS "${bpf_objects}" COMPILE_DEFINITIONS BPF_OBJECT_DIR="${bpf_dir}")
