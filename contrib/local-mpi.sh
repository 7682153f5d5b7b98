# shellcheck shell=bash
# Sourced by scripts that run MPI jobs on this machine alone: keeps all traffic on loopback, and
# lets Open MPI start more ranks than there are cores, also in a container whose only user is root.
export UCX_NET_DEVICES=lo
export OMPI_MCA_btl=self OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_rmaps_base_oversubscribe=1
export PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
export OMPI_MCA_hwloc_base_binding_policy=none PRTE_MCA_hwloc_default_binding_policy=none
if ((EUID == 0)); then
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
fi

# write_hpcc_input RANKS. It goes by line: one problem of order 256, in blocks of 32, on 2 by
# RANKS/2 processes.
write_hpcc_input() {
    printf '%s\n' - - HPL.out 8 1 256 1 32 0 1 2 $(($1 / 2)) 16.0 1 2 1 4 1 2 1 1 1 1 1 1 2 64 \
        0 0 1 8 - 0 0 0 0 >hpccinf.txt
    rm -f hpccoutf.txt
}

# MPIRandomAccess allows itself 1% of errors, and on a crowded host has some without Weft too.
hpcc_succeeded() {
    ! grep -E 'FAILED|^Success=[^1]' hpccoutf.txt && grep -qx Success=1 hpccoutf.txt
}
