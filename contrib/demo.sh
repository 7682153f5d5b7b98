#!/bin/bash
# Builds Weft, installing what is missing, and runs one MPI program on it and on the system's UCX.
set -euo pipefail

# shellcheck source=buildlib/steps.sh
. "$(dirname "$0")/../buildlib/steps.sh"
# shellcheck source=contrib/local-mpi.sh
. "$root/contrib/local-mpi.sh"

rounds=5
weft=$out/demo/bin/weft
program=$out/demo/mpi_bench
results=$out/demo/results

build() {
    configure_tree demo "$root" && make_in demo &&
        mpicc.openmpi -O2 -o "$program" "$root/contrib/examples/mpi_bench.c"
}

# Both get the same settings, and take turns so that both meet the same noise.
measure() {
    local job=(timeout 120 "$weft" run mpiexec.openmpi -n 2 --bind-to core:overload-allowed)
    for ((round = 0; round < rounds; round++)); do
        "${job[@]}" env -u LD_PRELOAD "$program" >"$results.ucx.$round" &&
            "${job[@]}" "$program" >"$results.weft.$round" || return
    done
}

# median LIBRARY LINE
median() {
    awk -F '\t' -v line="$2" 'FNR == line { print $2 }' "$results.$1".* | sort -g |
        sed -n "$((rounds / 2 + 1))p"
}

install_packages 'build|demo'
step "building Weft" build
step "running $rounds rounds on each" measure

echo
echo "Open MPI, 2 ranks on this host, the same binary both times. Medians of $rounds rounds."
echo "  UCX:  $(head -n 1 "$results.ucx.0")"
echo "  Weft: $(head -n 1 "$results.weft.0")"
printf '\n%-46s %9s %9s %9s\n' '' UCX Weft speed-up
line=1
while IFS=$'\t' read -r name _ better; do
    line=$((line + 1))
    awk -v name="$name" -v better="$better" -v ucx="$(median ucx $line)" -v weft="$(median weft $line)" \
        'BEGIN { printf "%-46s %9.2f %9.2f %8.1fx\n", name, ucx, weft,
                 better == "lower" ? ucx / weft : weft / ucx }'
done < <(tail -n +2 "$results.weft.0")
echo
echo "Try your own program:  $weft run --stats mpirun -n 2 ./program"
