cmake_minimum_required(VERSION 3.13)
project(fieldmodel VERSION 0.1.0 LANGUAGES C)
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# Static, unless BUILD_SHARED_LIBS is on.
add_library(fieldmodel fieldmodel.c)
add_library(fieldmodel::fieldmodel ALIAS fieldmodel)
set_target_properties(fieldmodel PROPERTIES
  C_STANDARD 99
  POSITION_INDEPENDENT_CODE ON
  PUBLIC_HEADER fieldmodel.h
  SOVERSION ${PROJECT_VERSION_MAJOR}
  WINDOWS_EXPORT_ALL_SYMBOLS ON)
target_include_directories(fieldmodel PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
if(WIN32)
  target_link_libraries(fieldmodel PRIVATE advapi32)
  set(SYSTEM_LIBRARIES -ladvapi32)
endif()

# The .pc file finds the rest from its own place, so that the prefix can be chosen or moved later.
file(RELATIVE_PATH HEADERS_FROM_LIBRARIES ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(fieldmodel.pc.in fieldmodel.pc @ONLY)
write_basic_package_version_file(fieldmodel-config-version.cmake COMPATIBILITY SameMajorVersion)

set(PACKAGE_FOLDER ${CMAKE_INSTALL_LIBDIR}/cmake/fieldmodel)
install(TARGETS fieldmodel EXPORT fieldmodel
  ARCHIVE DESTINATION ${CMAKE_INSTALL_LIBDIR}
  LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}
  RUNTIME DESTINATION ${CMAKE_INSTALL_BINDIR}
  PUBLIC_HEADER DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT fieldmodel NAMESPACE fieldmodel:: FILE fieldmodel-config.cmake DESTINATION ${PACKAGE_FOLDER})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/fieldmodel-config-version.cmake DESTINATION ${PACKAGE_FOLDER})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/fieldmodel.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
