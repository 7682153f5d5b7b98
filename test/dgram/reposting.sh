#!/bin/bash
# Measures ud_verbs on the software adapter with each order of reposting. `make compare-reposting`
# builds a module for each under reposting/, and runs this; docs/datagrams.md explains the figures.
# The orders alternate, for ROUNDS (5) rounds of each of the parts that are named, or of all:
#
#   reposting.sh [counts] [alltoall] [gather]
set -euo pipefail

here=$(dirname "$(realpath "$0")")
# shellcheck source=contrib/local-mpi.sh
. "$here/../../contrib/local-mpi.sh"
export UCX_TLS=ud_verbs,self UCX_NET_DEVICES=mlx5_0:1
ulimit -l 8192 # the usual limit, which gives a depth of 128

# Each part prints lines of a name and its figures, with tabs between them.

counts() {
    local messages
    messages=$(LD_LIBRARY_PATH=lib bin/weft sim valgrind -q --tool=callgrind --collect-atstart=no \
        --callgrind-out-file=reposting/profile reposting/instructions 1 waiting)
    callgrind_annotate --inclusive=yes --threshold=100 --auto=no reposting/profile |
        awk -v messages="$messages" '{ gsub(",", "", $1) } /ud\.c:repost / { total = $1 }
            /ud\.c:ud_receive / { seen = 1 }
            END { printf "ping-pong: instructions of reposting\t%.0f\n", total / messages; exit !seen }'
    # The test fails for every order but Weft's, and prints its figure all the same.
    { "$here/../gtest/run.sh" -p test/gtest/gtest_uct -f "RepostFaults.Buffers*" ud_verbs || true; } |
        sed -n 's/^\(packets before the first drop\): /burst: \1\t/p'
}

alltoall() {
    bin/weft sim bin/weft perf -x ud_verbs -r1 -t100 --json tag_lat |
        sed -E 's/.*"p50_us": ([0-9.]+).*/ping-pong: us\t\1/'
    bin/weft sim bin/weft run mpiexec.openmpi -n 4 reposting/collective alltoall
}

# The receiver has a core to itself, so that packets arrive while it works, and a depth of 32.
gather() (
    local cores
    read -ra cores < <(python3 -c 'import os; print(*os.sched_getaffinity(0))')
    ulimit -l 2048
    taskset -c "${cores[0]}" bin/weft sim bin/weft run mpiexec.openmpi \
        -n 1 taskset -c "${cores[1]?this needs two cores}" reposting/collective gather : \
        -n 5 reposting/collective gather
)

(($#)) || set -- counts alltoall gather
for part; do
    for ((round = 0; round < ${ROUNDS:-5}; round++)); do
        for order in after before deeper weft; do
            WEFT_MODULE_DIR=$PWD/reposting/$order "$part" </dev/null | sed "s/^/$order\t/"
        done
    done
done | python3 -c '
import statistics, sys
table = {}
for line in sys.stdin:
    order, name, figure = line.split("\t")
    table.setdefault(name, {}).setdefault(order, []).append(float(figure))
line = "{:40}" + "{:>22}" * 4
print(line.format("median (range)", *next(iter(table.values()))))
for name, orders in table.items():
    print(line.format(name, *(f"{statistics.median(f):.4g} ({min(f):.4g}-{max(f):.4g})"
                              for f in orders.values())))
'
