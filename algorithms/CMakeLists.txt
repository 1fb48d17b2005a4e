file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(fedlane_algorithms STATIC ${sources})
target_link_libraries(fedlane_algorithms PUBLIC fedlane_executor)
