#!/bin/bash
# Measures Weft beside UCX and beside the MPIs' own transports, and writes a report in Markdown.
set -euo pipefail

here=$(dirname "$(realpath "$0")")
sections=(shm tcp rest-shm rest-tcp scale
    sweep-{shm,nocma,tcp}{,-both,-unaligned,-latency}
    {mpi,netpipe,hpcc,mpi4py,imb}-{shm,tcp})

usage() {
    cat <<END
Usage: $0 [OPTION...] [SECTION...]
Runs the sections (default: all), then prints a report of everything measured so far in DIR.

  -w WEFT    the weft command (default: \$WEFT, or the one in PATH)
  -o DIR     where results, report.md and sweep.svg go (default: weft-comparison)
  -p PREFIX  also use the UCX and the MPI installed there; repeatable
  -r ROUNDS  runs of each contender (default: what fits into about a minute per section)

Sections, or patterns such as 'sweep-*':
$(fmt -w 90 <<<"${sections[*]} report" | sed 's/^/  /')
END
}

die() {
    echo "compare.sh: $*" >&2
    exit 2
}

weft=${WEFT:-weft} out=weft-comparison prefixes=() rounds=''
while getopts w:o:p:r:h option; do
    case $option in
    w) weft=$OPTARG ;;
    o) out=$OPTARG ;;
    p) [[ -d $OPTARG/lib ]] || die "$OPTARG has no lib directory"
       prefixes+=("$(realpath "$OPTARG")") ;;
    r) [[ $OPTARG =~ ^[1-9][0-9]*$ ]] || die "-r takes a number"
       rounds=$OPTARG ;;
    h) usage && exit ;;
    *) usage >&2 && exit 2 ;;
    esac
done
shift $((OPTIND - 1))

chosen=()
for pattern in "${@:-*}"; do
    count=${#chosen[@]}
    for section in "${sections[@]}" report; do
        # shellcheck disable=SC2053 # it is a pattern
        [[ $section != $pattern ]] || chosen+=("$section")
    done
    ((${#chosen[@]} > count)) || die "there is no section '$pattern'; -h lists them"
done

command -v jq >/dev/null || die "jq is missing; install it"
command -v "$weft" >/dev/null || die "cannot find '$weft'; name the weft command with -w"
weft=$(realpath "$(command -v "$weft")")
mkdir -p "$out"
out=$(realpath "$out")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# shellcheck source=contrib/local-mpi.sh
. "$here/local-mpi.sh"
# shellcheck source=contrib/compare/ucp.sh
. "$here/compare/ucp.sh"
# shellcheck source=contrib/compare/mpi.sh
. "$here/compare/mpi.sh"

failed=0
for section in "${chosen[@]}"; do
    [[ $section != report ]] || continue
    echo "compare.sh: $section" >&2
    case $section in
    shm | tcp) measure_targets "$section" ;;
    rest-*) measure_rest "${section#*-}" ;;
    scale) measure_scale ;;
    sweep-*) measure_sweep "${section#*-}" ;;
    *) measure_mpi "${section%-*}" "${section#*-}" ;;
    esac >section.jsonl
    # Only now, so that an interrupted section leaves the earlier results as they were.
    mv section.jsonl "$out/$section.jsonl"
done

for section in "${sections[@]}"; do
    [[ ! -s $out/$section.jsonl ]] ||
        jq -c --arg section "$section" '.section = $section' "$out/$section.jsonl"
done >all.jsonl
plot_sweeps all.jsonl
jq -rs --arg machine "$(sed -n '/^model name/{s/.*: //p;q}' /proc/cpuinfo), $(nproc --all) CPUs, $(uname -sr)" \
    -f "$here/compare/report.jq" all.jsonl | tee "$out/report.md"
((failed == 0)) || echo "compare.sh: some runs failed; the report lists them" >&2
exit "$failed"
