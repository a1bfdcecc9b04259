# Defines `kernels`: everything but the XLA handlers, with task.cc once for each instruction set.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(KERNELS_DIR ${CMAKE_CURRENT_LIST_DIR})

find_package(Threads REQUIRED)
add_library(kernels STATIC
            ${KERNELS_DIR}/builds.cc ${KERNELS_DIR}/depthwise.cc ${KERNELS_DIR}/plan.cc)
target_include_directories(kernels PUBLIC ${KERNELS_DIR})
target_link_libraries(kernels PUBLIC Threads::Threads)

# A tile's sums and seven taps must fit the vector registers, and a tile must be even.
function(add_build name lanes tile)
  add_library(${name} OBJECT ${KERNELS_DIR}/task.cc)
  target_compile_definitions(${name} PRIVATE JK_BUILD=${name} JK_LANES=${lanes} JK_TILE=${tile})
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-strict-aliasing ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_build(avx512 16 14 -mavx512f -mfma -mprfchw)
  add_build(avx2 8 8 -mavx2 -mfma -mprfchw)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_build(neon 4 14)
endif()
add_build(portable 4 6)
add_build(scalar 1 4)
