# The software adapter links no RDMA library. It takes the adapter's formats from their headers.
AC_DEFUN([WEFT_SIM], [
WEFT_COMPONENT([sim], [software adapter (weft sim)], [libibverbs-dev and glibc 2.36 or later],
               [AC_CHECK_HEADERS([rdma/mlx5_user_ioctl_cmds.h sys/pidfd.h], [], [found=no])
                AC_CHECK_DECL([MLX5_OPCODE_MMO], [], [found=no], [#include <infiniband/mlx5dv.h>])])
])
