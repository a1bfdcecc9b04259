cmake_minimum_required(VERSION 3.18)
project(jkernels LANGUAGES CXX)

include(kernels.cmake)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import jaxlib; print(jaxlib.__version__, jaxlib.__path__[0], sep=';', end='')"
  OUTPUT_VARIABLE JAXLIB)
list(GET JAXLIB 0 JAXLIB_VERSION)
list(GET JAXLIB 1 JAXLIB_DIR)

add_library(jkernels SHARED ffi/estimate.cc ffi/handlers.cc ffi/simulation.cc ffi/version1.cc)
# ctypes loads it, and takes this name on every system.
set_target_properties(jkernels PROPERTIES PREFIX lib SUFFIX .so)
target_compile_definitions(jkernels PRIVATE JK_JAXLIB_VERSION="${JAXLIB_VERSION}")
target_include_directories(jkernels SYSTEM PRIVATE ${JAXLIB_DIR}/include)
target_link_libraries(jkernels PRIVATE kernels)
set(FOLDER jkernels/_backends/cpu)
install(TARGETS jkernels LIBRARY DESTINATION ${FOLDER} RUNTIME DESTINATION ${FOLDER})
