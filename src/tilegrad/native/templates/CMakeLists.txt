# Builds a static library, a shared one and the example, for the target @TARGET@.
# In your own project: add_subdirectory(this folder), and link @NAME@.
cmake_minimum_required(VERSION 3.13)
project(@NAME@ C)

find_package(Threads REQUIRED)

set(runtime @RUNTIME@)
list(TRANSFORM runtime REPLACE ".+" "runtime/\\0.c")

add_library(@NAME@_objects OBJECT @NAME@.c ${runtime})
set_target_properties(@NAME@_objects PROPERTIES C_STANDARD 99 POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
    target_compile_options(@NAME@_objects PRIVATE -O2)
endif()

add_library(@NAME@ STATIC $<TARGET_OBJECTS:@NAME@_objects> @KERNELS@)
add_library(@NAME@_shared SHARED $<TARGET_OBJECTS:@NAME@_objects> @KERNELS@)
foreach(library @NAME@ @NAME@_shared)
    set_target_properties(${library} PROPERTIES OUTPUT_NAME @NAME@)
    target_include_directories(${library} INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
    target_link_libraries(${library} PUBLIC Threads::Threads @LIBRARIES@)
endforeach()
# Recent Android devices have pages of 16 KiB.
target_link_options(@NAME@_shared PRIVATE "LINKER:-z,max-page-size=16384")

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
    add_executable(example example.c)
    target_link_libraries(example @NAME@)
endif()
