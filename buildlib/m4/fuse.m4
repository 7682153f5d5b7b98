AC_DEFUN([WEFT_FUSE], [
WEFT_COMPONENT([fuse], [weft vfs mount], [libfuse3-dev],
               [PKG_CHECK_MODULES([FUSE], [fuse3], [], [found=no])])
])
