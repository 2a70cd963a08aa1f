# Ferry::omptarget  links ferry in place of LLVM's libomptarget. The offload flags are yours to set.
# Ferry::cpu        also builds C, C++ and Fortran for CPU devices.
#
# ferry_sanitize(TARGET thread|address) builds a target for a sanitizer, with clang or GCC. The variable FERRY_SANITIZE
# does that for all that link one of the targets above.

function(ferry_sanitize target kind)
  get_target_property(is_imported ${target} IMPORTED)
  set(scope PRIVATE)
  if(is_imported)
    set(scope INTERFACE)
  endif()
  get_property(languages GLOBAL PROPERTY ENABLED_LANGUAGES)
  list(FILTER languages INCLUDE REGEX "^(C|CXX|Fortran)$")
  foreach(language IN LISTS languages)
    if(CMAKE_${language}_COMPILER_ID MATCHES "Flang")
      message(WARNING "ferry: Flang has no sanitizers, so the Fortran of ${target} is not instrumented")
      continue()
    endif()
    execute_process(
      COMMAND "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../../../bin/ferry" flags --sanitize "${kind}"
              --compiler "${CMAKE_${language}_COMPILER}"
      OUTPUT_VARIABLE flags OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_VARIABLE error RESULT_VARIABLE status)
    if(NOT status EQUAL 0)
      message(FATAL_ERROR "${error}")
    endif()
    string(REPLACE "," "$<COMMA>" flags "${flags}")
    target_compile_options(${target} ${scope} "$<$<COMPILE_LANGUAGE:${language}>:SHELL:${flags}>")
    target_link_options(${target} ${scope} "$<$<LINK_LANGUAGE:${language}>:SHELL:${flags}>")
  endforeach()
endfunction()

if(TARGET Ferry::omptarget)
  return()
endif()

get_filename_component(ferry_libdir "${CMAKE_CURRENT_LIST_DIR}/../../ferry" REALPATH)

# The compiler adds -lomptarget itself, and must find the same file.
add_library(Ferry::omptarget SHARED IMPORTED)
set_target_properties(Ferry::omptarget PROPERTIES
  IMPORTED_LOCATION "${ferry_libdir}/libomptarget.so"
  INTERFACE_LINK_DIRECTORIES "${ferry_libdir}")

# In quotes, the path survives being split into words.
set(ferry_libdir "\"${ferry_libdir}\"")
set(ferry_offload -fopenmp -fopenmp-targets=x86_64-pc-linux-gnu)
set(ferry_fortran "SHELL:@FORTRAN@")

add_library(Ferry::cpu INTERFACE IMPORTED)
set_target_properties(Ferry::cpu PROPERTIES
  INTERFACE_LINK_LIBRARIES Ferry::omptarget
  INTERFACE_COMPILE_OPTIONS "${ferry_offload};$<$<COMPILE_LANGUAGE:Fortran>:${ferry_fortran}>"
  INTERFACE_LINK_OPTIONS "${ferry_offload};$<$<LINK_LANGUAGE:Fortran>:${ferry_fortran}>")

if(FERRY_SANITIZE)
  ferry_sanitize(Ferry::omptarget "${FERRY_SANITIZE}")
endif()

unset(ferry_libdir)
unset(ferry_offload)
unset(ferry_fortran)
