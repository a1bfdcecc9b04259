cmake_minimum_required(VERSION 3.18)
project(driver LANGUAGES CXX)

include(../../../../csrc/kernels.cmake)

# The AVX-512 microkernels' sizes, in instructions that any processor has. AddressSanitizer also sees their
# partial loads and stores, where it is blind to masked ones.
add_executable(driver driver.cc)
add_isa(wide 16 32 14 FLAGS -Og -Wno-psabi DOTS amx_bf16 amx_int8 dpbf16 vnni)
target_link_libraries(driver PRIVATE kernels)
