AC_DEFUN([WEFT_VALGRIND], [
WEFT_COMPONENT([valgrind], [memcheck annotations], [valgrind],
               [AC_CHECK_HEADER([valgrind/memcheck.h], [], [found=no])])
])
