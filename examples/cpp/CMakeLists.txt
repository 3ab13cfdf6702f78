cmake_minimum_required(VERSION 3.13)
project(classify LANGUAGES CXX)

# The client if it is installed, and otherwise the one in this repository.
find_package(fieldmodel QUIET)
if(NOT fieldmodel_FOUND)
  add_subdirectory(../../clients/c fieldmodel)
endif()

add_executable(classify classify.cpp)
target_compile_features(classify PRIVATE cxx_std_11)
target_link_libraries(classify PRIVATE fieldmodel::fieldmodel)
