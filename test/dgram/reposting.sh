#!/bin/bash
# Measures ud_verbs on the software adapter with each order of reposting: the median latency of 8
# bytes, all-to-all among 4 ranks, and the packets that found no buffer during the latter.
# `make compare-reposting` builds a module for each under reposting/, and runs this.
set -euo pipefail

here=$(dirname "$(realpath "$0")")
# shellcheck source=contrib/local-mpi.sh
. "$here/../../contrib/local-mpi.sh"
export UCX_TLS=ud_verbs,self UCX_NET_DEVICES=mlx5_0:1
ulimit -l 8192 # the usual limit, which gives 128 buffers

figures=$(for ((round = 0; round < ${ROUNDS:-5}; round++)); do
    for order in after before weft; do
        export WEFT_MODULE_DIR=$PWD/reposting/$order
        latency=$(bin/weft sim bin/weft perf -x ud_verbs -r1 -t100 --json tag_lat)
        echo -n "$order $(sed -E 's/.*"p50_us": ([0-9.]+).*/\1/' <<<"$latency") "
        bin/weft sim sh -ec 'bin/weft run mpiexec.openmpi -n 4 reposting/alltoall </dev/null
            bin/weft sim -c "count of=drops"'
    done
done)
python3 -c '
import statistics, sys
rows = [line.split() for line in sys.stdin]
line = "{:8}" + "{:>20}" * 5
print(line.format("order", "8 B, us", "64 KiB, ms", "512 KiB, ms", "4 MiB, ms", "drops"))
for order in dict.fromkeys(row[0] for row in rows):
    columns = zip(*(map(float, row[1:]) for row in rows if row[0] == order))
    print(line.format(order, *(f"{statistics.median(c):.4g} ({min(c):.4g}-{max(c):.4g})"
                               for c in columns)))
' <<<"$figures"
