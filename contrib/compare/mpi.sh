# shellcheck shell=bash disable=SC2154,SC2034 # the variables are compare.sh's
# The sections of compare.sh that run MPI programs, on two ranks bound to a core each.

unset OMPI_MCA_hwloc_base_binding_policy PRTE_MCA_hwloc_default_binding_policy
export OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1

# An MPI is a prefix, or Debian's openmpi or mpich. Sets mpi_name, flavor, mpicc and launcher.
choose_mpi() {
    local bin='' suffix=.$1 about

    [[ $1 != /* ]] || bin=$1/bin/ suffix=''
    mpicc=${bin}mpicc$suffix
    launcher=("${bin}mpiexec$suffix" -n 2)
    about=$("${launcher[0]}" --version 2>&1) || return
    mpi_name=$(grep -oE '[0-9]+\.[0-9]+' <<<"$about" | sed -n 1p)
    if [[ $about == *HYDRA* ]]; then
        flavor=mpich mpi_name="MPICH $mpi_name"
        launcher+=(-launcher fork -localhost 127.0.0.1 -bind-to core)
    else
        flavor=openmpi mpi_name="Open MPI $mpi_name"
        launcher+=(--bind-to core)
    fi
}

# Sets program to the command, if it is linked against the library of the MPI in $1. A prefix's
# library stands in for the one that Debian linked, where they have the same name.
use_binary() {
    local mpi=$1 binary path='' wanted=libmpi.so.40
    binary=$(command -v "$2") || return
    shift 2
    [[ $flavor == openmpi ]] || wanted=libmpich.so.12
    [[ $mpi != /* ]] || path=$mpi/lib
    [[ $(LD_LIBRARY_PATH=$path ldd "$binary") == *"$wanted => $path"/* ]] || return
    program=(env ${path:+"LD_LIBRARY_PATH=$path"} "$binary" "$@")
}

# For each benchmark, prepare_NAME MPI sets program or fails, and run_NAME prints lines of
# "METRIC (UNIT)|VALUE". Less is better only if the unit is us.
prepare_mpi() {
    program=("./bench-${mpi_name// /}")
    [[ -x ${program[0]} ]] || OMPI_CC=cc MPICH_CC=cc "$mpicc" -O2 -o "${program[0]}" \
        "$here/compare/bench.c" "-Wl,-rpath,$(dirname "$(command -v "$mpicc")")/../lib"
}

run_mpi() {
    launch
}

prepare_netpipe() {
    use_binary "$1" NPopenmpi || use_binary "$1" NPmpich2
}

run_netpipe() {
    # Its rate, in units of 2^20 bits a second, has more digits than its time.
    launch -p 0 -l 8 -u 8 -n 10000 -o np.out >/dev/null &&
        awk '{print "8 B (us)|" 64 / $2 / 1.048576}' np.out &&
        launch -p 0 -l 32768 -u 1048576 -n 20 -o np.out >/dev/null &&
        awk '$1 == 32768 || $1 == 1048576 {print $1 / 1024 " KiB (GB/s)|" $2 * 131072e-9}' np.out
}

prepare_hpcc() {
    # Its example input, on a grid of 1 by 2.
    use_binary "$1" hpcc &&
        sed 's/^2\( *Ps\)/1\1/' /usr/share/doc/hpcc/examples/_hpccinf.txt >hpccinf.txt
}

run_hpcc() {
    rm -f hpccoutf.txt
    launch >/dev/null && grep -q '^Success=1' hpccoutf.txt &&
        sed -n 's/^MPIRandomAccess_GUPs=/RandomAccess (GUP\/s)|/p; s/^MPIFFT_Gflops=/FFT (Gflop\/s)|/p' \
            hpccoutf.txt
}

prepare_mpi4py() {
    local python=$1/bin/python3

    [[ $1 != openmpi ]] || python=/usr/bin/python3
    program=("$python" -m mpi4py.bench pingpong --array none --min-size 8 --max-size 1048576
        --loop 1000 --loop-large 50)
    # Version 4 brought the benchmark.
    "$python" -c 'from mpi4py.bench import pingpong' 2>/dev/null
}

run_mpi4py() {
    launch | awk '$1 == 8 {print "8 B (us)|" $4 * 1e6}
                  $1 == 32768 || $1 == 1048576 {print $1 / 1024 " KiB (GB/s)|" $2 / 1000}'
}

prepare_imb() {
    printf '%s\n' 8 32768 1048576 >lengths
    use_binary "$1" IMB-MPI1 PingPong Exchange Allreduce Alltoall -msglen lengths -iter 5000,40
}

run_imb() {
    launch | awk '/^# Benchmarking/ {name = $3}
                  $1 ~ /^(8|32768|1048576)$/ {
                      print name ", " ($1 == 8 ? "8 B" : $1 / 1024 " KiB") " (us)|" \
                          (name == "PingPong" ? $3 : $5)}'
}

launch() {
    timeout -k 2 40 "${launcher[@]}" "${wrapper[@]}" "${program[@]}" "$@" </dev/null 2>>errors
}

# Sets wrapper to what makes a rank use Weft, UCX or the MPI's own transport. Fails if it has none.
choose_path() {
    local transport=$1 path=$2

    wrapper=(env "UCX_TLS=$transport,self" "$weft" run)
    case $path,$flavor,$transport in
    Weft,*) wrapper+=(--stats) ;;
    UCX,*) wrapper+=(env -u LD_PRELOAD) ;;
    own,openmpi,shm) wrapper=(env OMPI_MCA_pml=ob1 'OMPI_MCA_btl=self,vader') ;;
    own,openmpi,tcp)
        wrapper=(env OMPI_MCA_pml=ob1 'OMPI_MCA_btl=self,tcp' OMPI_MCA_btl_tcp_if_include=lo)
        ;;
    # Debian builds MPICH without its own shared memory.
    own,mpich,shm) [[ $mpi == /* ]] && wrapper=(env MPIR_CVAR_CH4_NETMOD=ucx) ;;
    *) false ;;
    esac
}

# mpi_round BENCHMARK TRANSPORT ROUND
mpi_round() {
    local mpi path cause
    local -A titles=([mpi]='MPI' [netpipe]=NetPIPE [hpcc]='HPC Challenge' [mpi4py]=mpi4py
        [imb]='Intel MPI Benchmarks')

    for mpi in "${prefixes[@]}" openmpi mpich; do
        if ! choose_mpi "$mpi" || ! "prepare_$1" "$mpi"; then
            continue
        fi
        for path in Weft UCX own; do
            choose_path "$2" "$path" || continue
            cause=''
            : >errors
            if ! "run_$1" >figures || [[ ! -s figures ]]; then
                cause="no result: $(grep -m1 '[[:alpha:]]' errors || true)" failed=1
            elif [[ $path == Weft ]] && ! grep -qE "^weft: .* $2 sent [1-9]" errors; then
                cause="the job's messages did not go through Weft" failed=1
            fi
            [[ -z $cause ]] || echo >figures
            jq -Rc --arg title "${titles[$1]} over $2" --argjson round "$3" --arg error "$cause" \
                --arg contender "$mpi_name, ${path/own/its own $2}" '{$title, $contender, $round} +
                if $error != "" then {$error} else split("|") | {metric: .[0], value: (.[1] | tonumber)} end' \
                figures
        done
    done
}

# Without -r, goes on while another round should end within the minute.
measure_mpi() {
    local start=$SECONDS round

    for ((round = 1; round <= ${rounds:-7}; round++)); do
        mpi_round "$1" "$2" "$round"
        [[ $rounds ]] || (((SECONDS - start) * (round + 1) <= 60 * round)) || break
    done
    [[ -s section.jsonl ]] || echo "compare.sh: skipped, because no MPI here has $1" >&2
}
