# The RDMA module, and within it what needs libmlx5 and what needs its DMA engine.
AC_DEFUN([WEFT_IB], [
WEFT_COMPONENT([verbs], [rc_verbs and ud_verbs], [libibverbs-dev],
               [AC_CHECK_HEADER([infiniband/verbs.h], [], [found=no])
                AC_CHECK_LIB([ibverbs], [_ibv_query_gid_ex], [:], [found=no])])
WEFT_COMPONENT([mlx5], [rc_mlx5 and dc_mlx5], [libibverbs-dev with mlx5dv],
               [found=$have_verbs
                AC_CHECK_HEADER([infiniband/mlx5dv.h], [], [found=no])
                AC_CHECK_LIB([mlx5], [mlx5dv_create_qp], [:], [found=no], [-libverbs])])
WEFT_COMPONENT([gga], [gga_mlx5], [libibverbs-dev 37 or later],
               [found=$have_mlx5
                AC_CHECK_DECLS([MLX5_OPCODE_MMO, MLX5DV_QP_EX_WITH_MEMCPY], [], [found=no],
                               [#include <infiniband/mlx5dv.h>])])
])
