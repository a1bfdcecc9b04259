# Defines `kernels`: everything but the XLA handlers, with ukernels/ once for each instruction set.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded) # so that the library needs no other
set(KERNELS_DIR ${CMAKE_CURRENT_LIST_DIR})

# The microkernels use GCC's vector types. GCC itself misaligns them on Windows' stack.
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "Clang|GNU|IntelLLVM" OR (WIN32 AND CMAKE_COMPILER_IS_GNUCXX))
  message(FATAL_ERROR "jkernels needs GCC or Clang, and on Windows Clang or clang-cl. "
                      "This compiler is ${CMAKE_CXX_COMPILER_ID}.")
endif()
if(MSVC)
  set(GNU_FLAG /clang:) # clang-cl takes GCC's flags after this.
endif()
# A result must not depend on which copy of a loop found it. With "fast", Clang fuses a multiply-add
# in some copies and not in others. GCC before 14 fuses none with "on".
if(CMAKE_COMPILER_IS_GNUCXX)
  set(CONTRACTION fast)
else()
  set(CONTRACTION on)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG ${GNU_FLAG}-fno-tree-vectorize")

include(CheckCXXCompilerFlag)
include(CheckCXXSymbolExists)
find_package(Threads REQUIRED)
set(SOURCES attention/attention.cc block/block.cc dwconv/nchw.cc dwconv/nhwc.cc
            ffi/between.cc ffi/call.cc ffi/convolutions.cc ffi/integers.cc ffi/operands.cc ffi/source.cc
            fir/fft.cc fir/fir.cc igemm/doubts.cc igemm/igemm.cc igemm/packed.cc igemm/wgrad.cc
            igemm/winograd.cc igemm/winograd_wgrad.cc norm/moments.cc norm/norm.cc
            pool/backward.cc pool/pool.cc resample/resample.cc runtime/dots.cc runtime/gather.cc runtime/isa.cc
            runtime/platform.cc runtime/pool.cc runtime/repair.cc runtime/schedule.cc runtime/view.cc)
list(TRANSFORM SOURCES PREPEND ${KERNELS_DIR}/)
add_library(kernels STATIC ${SOURCES})
target_include_directories(kernels PUBLIC ${KERNELS_DIR})
target_link_libraries(kernels PUBLIC Threads::Threads)

# Compiles a file in a namespace of its own, with an instruction set's vectors.
function(add_object name source lanes registers tile)
  add_library(${name} OBJECT ${KERNELS_DIR}/${source})
  target_include_directories(${name} PRIVATE ${KERNELS_DIR})
  target_compile_definitions(
    ${name} PRIVATE JK_ISA=${name} JK_LANES=${lanes} JK_REGISTERS=${registers} JK_TILE=${tile})
  target_compile_options(
    ${name} PRIVATE ${GNU_FLAG}-ffp-contract=${CONTRACTION} ${GNU_FLAG}-fno-strict-aliasing ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

# A depthwise tile's accumulators, seven taps and one input must fit the vector registers. DOTS are
# files of dots/, the fastest first, each with the flags that it needs after colons. A compiler
# that is too old for those leaves the entry out.
set(DOTS_FILE ${CMAKE_CURRENT_BINARY_DIR}/dots.inc)
file(WRITE ${DOTS_FILE} "")
target_include_directories(kernels PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
function(add_isa name lanes registers tile)
  cmake_parse_arguments(PARSE_ARGV 4 OWN "" "" "FLAGS;DOTS")
  if(name IN_LIST SKIPPED_ISAS)
    target_compile_definitions(kernels PUBLIC JK_SKIPS_${name})
    return()
  endif()
  add_object(${name} ukernels/microkernels.cc ${lanes} ${registers} ${tile} ${OWN_FLAGS})
  foreach(entry IN LISTS OWN_DOTS ITEMS pairs)
    string(REPLACE ":" ";" flags ${entry})
    list(POP_FRONT flags dot)
    check_cxx_compiler_flag("${flags}" COMPILES_${dot}_${name})
    if(NOT COMPILES_${dot}_${name})
      continue()
    endif()
    add_object(${dot}_${name} dots/${dot}.cc ${lanes} ${registers} ${tile} ${OWN_FLAGS} ${flags})
    file(APPEND ${DOTS_FILE} "JK_DOT(${dot}, ${name})\n")
  endforeach()
endfunction()

# The compiler knows the target. CMAKE_SYSTEM_PROCESSOR is often the host's.
check_cxx_symbol_exists(__x86_64__ cstddef IS_X86_64)
check_cxx_symbol_exists(__aarch64__ cstddef IS_ARM64)
if(IS_X86_64)
  add_isa(avx512 16 32 14 FLAGS -mavx512f -mavx512bw -mavx512vl -mfma
          DOTS amx_bf16:-mamx-bf16:-mavx512bf16 dpbf16:-mavx512bf16 amx_int8:-mamx-int8 vnni:-mavx512vnni)
  add_isa(avx2 8 16 8 FLAGS -mavx2 -mfma -mf16c DOTS vnni:-mavxvnni)
elseif(IS_ARM64)
  add_isa(neon 4 32 14 DOTS bfdot:-march=armv8.2-a+bf16 sdot:-march=armv8.2-a+dotprod)
endif()
add_isa(portable 4 16 6)
