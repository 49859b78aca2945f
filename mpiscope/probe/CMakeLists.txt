cmake_minimum_required(VERSION 3.18)
project(mpiscope LANGUAGES C)

option(MPISCOPE_WERROR "Treat warnings as errors" OFF)
option(MPISCOPE_COVERAGE "For tests: count the lines that run, for gcov" OFF)
set(MPISCOPE_SANITIZE "" CACHE STRING "For tests: what to give -fsanitize, such as thread")
set(MPISCOPE_ABI "" CACHE STRING "The only MPI binary interface to build a core for, if not all")
set(abis mpich openmpi mpi_abi)
if(MPISCOPE_ABI)
  set(abis ${MPISCOPE_ABI})
endif()

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "mpiscope runs on Linux. Use a Linux container or WSL2.")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_C_FLAGS_RELEASE "-O2 -DNDEBUG")
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers -fno-plt
                    $<$<BOOL:${MPISCOPE_WERROR}>:-Werror>)

# Records are written and copied field by field, on purpose: see copy_operation.
add_compile_options(-fno-tree-vectorize -fno-tree-slp-vectorize
                    $<$<C_COMPILER_ID:GNU>:-fno-store-merging>)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_compile_options(-mprfchw)
endif()

set(can_inline_across_files OFF)
if(MPISCOPE_SANITIZE)
  add_compile_options(-fsanitize=${MPISCOPE_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${MPISCOPE_SANITIZE})
elseif(MPISCOPE_COVERAGE)
  add_compile_options(--coverage -fprofile-update=atomic -O0 -DMPISCOPE_COVERAGE)
  add_link_options(--coverage)
elseif(CMAKE_BUILD_TYPE STREQUAL "Release")
  include(CheckIPOSupported)
  check_ipo_supported(RESULT can_inline_across_files)
endif()

set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(GLOB generator CONFIGURE_DEPENDS generator/*.py)
add_custom_command(
  OUTPUT ${generated}/wrappers.c ${generated}/function_numbers.h ${generated}/function_types.h
         ${generated}/mpiscope_keys.h ${generated}/segment_layout.h ${generated}/vendor_rules.h
         ${generated}/substitutes.c
  COMMAND ${Python_EXECUTABLE} -B -m mpiscope.probe.generator ${generated}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/../..
  DEPENDS ${generator} layout.py vendor_rules.py ../recording/codes.py)
add_custom_target(generate DEPENDS ${generated}/wrappers.c)
include_directories(${CMAKE_CURRENT_SOURCE_DIR} ${generated})

# A rank may run on glibc 2.17, as in a container, whichever version the build machine has. Newer ones
# have moved these two libraries' functions into libc, and given them new versions. Linking against
# stand-ins, which are not installed, asks for them with no version, and loads the old libraries.
set(CMAKE_SKIP_BUILD_RPATH ON)
add_library(stand_in_dl SHARED glibc/libdl.c)
add_library(stand_in_pthread SHARED glibc/libpthread.c)
set_target_properties(stand_in_dl PROPERTIES OUTPUT_NAME dl SOVERSION 2)
set_target_properties(stand_in_pthread PROPERTIES OUTPUT_NAME pthread SOVERSION 0)
set_target_properties(stand_in_dl stand_in_pthread PROPERTIES C_VISIBILITY_PRESET default)
add_library(old_glibc INTERFACE)
# Before glibc 2.28, as in conda's sysroot, pthread_atfork is in this archive.
execute_process(COMMAND ${CMAKE_C_COMPILER} -print-file-name=libpthread_nonshared.a
                OUTPUT_VARIABLE nonshared OUTPUT_STRIP_TRAILING_WHITESPACE)
if(IS_ABSOLUTE "${nonshared}")
  target_link_libraries(old_glibc INTERFACE ${nonshared})
endif()
target_compile_options(old_glibc INTERFACE -include ${CMAKE_CURRENT_SOURCE_DIR}/glibc/old_names.h)

add_library(mpiscope_boot MODULE loader/boot.c loader/libmpi.c loader/objects.c loader/steps.c)
target_link_libraries(mpiscope_boot PRIVATE old_glibc stand_in_dl)
# Its hook runs before a sanitizer's runtime is up, and also in launchers.
if(MPISCOPE_SANITIZE)
  target_compile_options(mpiscope_boot PRIVATE -fno-sanitize=all)
  target_link_options(mpiscope_boot PRIVATE -fno-sanitize=all)
endif()

Python_add_library(_extension MODULE WITH_SOABI python/arrays.c python/call.c python/frames.c
                                                python/module.c)
add_dependencies(_extension generate)

# The relay loads this one. It needs CPython's headers, and none of its functions.
file(GLOB remote CONFIGURE_DEPENDS sampler/remote/*.c)
add_library(mpiscope_sampler MODULE ${remote} base/map.c)
add_dependencies(mpiscope_sampler generate)
target_include_directories(mpiscope_sampler SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
target_link_libraries(mpiscope_sampler PRIVATE old_glibc)
target_link_options(mpiscope_sampler PRIVATE -Wl,--no-undefined)

# A sanitizer's runtime is not in the relay, and does not know of the sampler's signal handler.
file(GLOB handler CONFIGURE_DEPENDS sampler/*.c)
if(MPISCOPE_SANITIZE)
  set_source_files_properties(${handler} PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
  target_compile_options(mpiscope_sampler PRIVATE -fno-sanitize=all)
  target_link_options(mpiscope_sampler PRIVATE -fno-sanitize=all)
endif()

file(GLOB core CONFIGURE_DEPENDS *.c base/*.c executor/*.c mpit/*.c process/*.c recorder/*.c
                                 recorder/checks/*.c reserve/*.c sampler/*.c stack/*.c)
list(APPEND core ${generated}/substitutes.c)
math(EXPR python_version "${Python_VERSION_MAJOR} * 256 + ${Python_VERSION_MINOR}")
foreach(abi ${abis})
  string(TOUPPER ${abi} upper)
  add_library(mpiscope_${abi} MODULE ${core} loader/bindings.c loader/files.c loader/libmpi.c
                                     loader/objects.c glibc/find_object.c ${generated}/wrappers.c)
  add_dependencies(mpiscope_${abi} generate)
  set_property(TARGET mpiscope_${abi} PROPERTY INTERPROCEDURAL_OPTIMIZATION
                                               ${can_inline_across_files})
  target_compile_definitions(
    mpiscope_${abi} PRIVATE ABI_${upper} PYTHON_VERSION_BUILT=${python_version}
                            PYTHON_EXTENSION_FILE="$<TARGET_FILE_NAME:_extension>")
  target_link_libraries(mpiscope_${abi} PRIVATE old_glibc stand_in_dl stand_in_pthread)
  # With an unwinder of its own, so that the program is not given a libgcc_s that it did not ask for.
  target_link_options(mpiscope_${abi} PRIVATE -Wl,--no-undefined -static-libgcc)
  install(TARGETS mpiscope_${abi} DESTINATION mpiscope/probe)
endforeach()

install(TARGETS mpiscope_boot mpiscope_sampler _extension DESTINATION mpiscope/probe)
install(FILES ${generated}/functions.json DESTINATION mpiscope/probe)
install(DIRECTORY include DESTINATION mpiscope/probe)
install(FILES ${generated}/mpiscope_keys.h DESTINATION mpiscope/probe/include)
