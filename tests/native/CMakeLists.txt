cmake_minimum_required(VERSION 3.18)
project(driver LANGUAGES CXX)

include(../../jkernels/_backends/cpu/native/kernels.cmake)

# The AVX-512 build's vector width and tile, in instructions that any processor has.
add_build(wide 16 14 -O1 -Wno-psabi)

add_executable(driver driver.cc)
target_link_libraries(driver PRIVATE kernels)
