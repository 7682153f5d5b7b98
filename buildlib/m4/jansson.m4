AC_DEFUN([WEFT_JANSSON], [
WEFT_COMPONENT([jansson], [weft perf and weft vfs], [libjansson-dev],
               [PKG_CHECK_MODULES([JANSSON], [jansson], [], [found=no])])
])
