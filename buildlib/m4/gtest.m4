AC_DEFUN([WEFT_GTEST], [
WEFT_COMPONENT([gtest], [googletest suites], [g++ libgtest-dev],
               [PKG_CHECK_MODULES([GTEST], [gtest >= 1.12], [], [found=no])])
dnl Only tests are written in C++, and optimising them takes longer than running them.
CXXFLAGS="$CXXFLAGS -O0 -g1"
])
