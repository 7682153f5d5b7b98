# shellcheck shell=bash disable=SC2154,SC2034 # the variables are compare.sh's
# The sections of compare.sh that use `weft perf`. Each prints JSON, one object per line.

# Prints "VERSION PATH" for each version of UCX in the prefixes or on the system, newest first.
find_ucx() {
    local library version

    {
        printf '%s/lib/libucp.so.0\n' "${prefixes[@]:-/nonexistent}"
        PATH=$PATH:/sbin ldconfig -p | sed -n 's/^\slibucp\.so\.0 .* => //p'
    } | while read -r library; do
        [[ -e $library ]] || continue
        version=$(sed -n 's/^Version: //p' "${library%/*}/pkgconfig/ucx.pc" 2>/dev/null) || true
        echo "${version:-$(realpath "$library" | tr ' ' _)} $library"
    done | sort -urV -k1,1
}

# Sets rivals to weft perf's options for them.
choose_rivals() {
    local transport=$1 version library

    rivals=()
    while read -r version library; do
        if [[ $transport == tcp && ${#rivals[@]} == 0 ]]; then
            rivals+=(-a "$library" --name "UCX $version tuned" -e UCX_TCP_TX_SEG_SIZE=64k
                -e UCX_TCP_RX_SEG_SIZE=256k -e UCX_RNDV_SCHEME=put_zcopy)
        fi
        rivals+=(-a "$library" --name "UCX $version")
    done < <(find_ucx)
    ((${#rivals[@]})) || die "found no UCX; install libucx0 or name a prefix with -p"
}

# perf TRANSPORT TITLE TARGET ARGUMENT...
perf() {
    local transport=$1 title=$2 target=$3
    shift 3
    "$weft" perf --json --name Weft -x "$transport" "${rivals[@]}" "$@" ${rounds:+-r "$rounds"} \
        </dev/null | jq -c --arg title "$title" --arg target "$target" '. + {$title, $target}' ||
        failed=1
}

measure_targets() {
    local transport=$1 shm tcp arguments title

    choose_rivals "$transport"
    # shellcheck disable=SC2086 # the arguments are several words
    while IFS='|' read -r shm tcp arguments title; do
        [[ -z ${!transport} ]] || perf "$transport" "$title" "${!transport}" --bare $arguments
    done < <(grep -v '^#' "$here/compare/targets.txt")
}

measure_rest() {
    choose_rivals "$1"
    perf "$1" "Rate, with a reply to each window" '' tag_burst
    perf "$1" "Stream latency" '' stream_lat
    perf "$1" "Stream bandwidth" '' stream_bw
    perf "$1" "Generic datatype" '' generic
    perf "$1" "Probing 2,048 unexpected messages" '' probe
    perf "$1" "Wake-up and reply" '' wakeup
    perf "$1" "Latency, thread-safe" '' --thread-safe tag_lat
    perf "$1" "Rate, thread-safe" '' --thread-safe tag_rate
    # UCX needs most of a minute to create 1,000 workers, so the section "scale" has Weft's figure.
    perf "$1" "Latency beside 100 idle peers" '' idle -w 100
    perf "$1" "One hop in a ring of 8 on 2 cores" '' ring
    if [[ $1 == tcp ]]; then
        perf "$1" "Connections" '' connect
    else
        perf "$1" "8 B put, library's memory" '' --allocate put
        perf "$1" "8 B get, library's memory" '' --allocate get
        perf "$1" "Fetch-and-add, library's memory" '' --allocate fadd
    fi
}

measure_scale() {
    rivals=()
    for transport in shm tcp; do
        perf "$transport" "Any-source receives" '' match -w 2048,20480
        perf "$transport" "Probes" '' probe -w 2048,20480
        perf "$transport" "Idle peers" '' idle -w 1,100,1000
    done
}

# measure_sweep PATH[-KIND]
measure_sweep() {
    local transport=shm title arguments=(-s 0:64m --odd -t 8 -r 3)

    case $1 in
    shm*) title=shm ;;
    nocma*) title='shm, copy refused' arguments+=(--no-cma) ;;
    tcp*) title=tcp transport=tcp ;;
    esac
    case $1 in
    *-both) title+=', both ways' arguments+=(tag_bibw) ;;
    *-unaligned) title+=', unaligned' arguments+=(tag_bw --offset 3) ;;
    *-latency) title+=', latency' arguments+=(tag_lat) ;;
    *) title+=', one way' arguments+=(tag_bw) ;;
    esac
    choose_rivals "$transport"
    perf "$transport" "$title" '' "${arguments[@]}"
}

# Draws a row for each sweep in the results: the figures on the left, Weft's ratio on the right.
plot_sweeps() {
    local rows

    jq -rs -f "$here/compare/plot.jq" "$1" >sweep.gnuplot
    rows=$(grep -c '^# row' sweep.gnuplot) || return 0
    if ! command -v gnuplot >/dev/null; then
        echo "compare.sh: no plot, because gnuplot is missing; install gnuplot-nox" >&2
        return
    fi
    for terminal in svg pngcairo; do
        gnuplot -e "set terminal $terminal size 1100,$((280 * rows)) font 'sans,10' \
            background 'white' noenhanced" sweep.gnuplot >"$out/sweep.${terminal%cairo}"
    done
}
