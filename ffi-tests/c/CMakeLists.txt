# A user's project: client.c as C and as C++, against whichever NCCL CMAKE_PREFIX_PATH leads to.
cmake_minimum_required(VERSION 3.16)
project(client C CXX)
find_package(NCCL 2.18 CONFIG REQUIRED)

configure_file(client.c client.cc COPYONLY)
add_executable(client-c client.c)
add_executable(client-c++ ${CMAKE_CURRENT_BINARY_DIR}/client.cc)
foreach(client client-c client-c++)
  target_link_libraries(${client} NCCL::nccl)
  target_include_directories(${client} SYSTEM PRIVATE ${CUDA_HEADERS})
endforeach()
