# The oracle is the agent itself, with another sampler. See stopping_sampler.c.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_executable(stack_oracle ${PROJECT_SOURCE_DIR}/agent/main/main.c
    stopping_sampler.c true_stack.c cfi_walk.c go_stacks.c tracee.c)
  target_compile_definitions(stack_oracle PRIVATE
    sampler_start=stopping_sampler_start sampler_stop=stopping_sampler_stop)
  target_link_libraries(stack_oracle PRIVATE farstack_agent ${collector_libraries} m)
  set_target_properties(stack_oracle PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tools)
endif()
