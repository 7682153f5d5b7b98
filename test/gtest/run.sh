#!/bin/bash
# Runs a googletest program once for each transport. Start it in the build directory.
#
#   run.sh [-p PROGRAM] [-f PATTERN] [-u COMMAND] [TRANSPORT...]
#
#   -p  the program (default: test/gtest/gtest_ucp)
#   -f  only the tests that match, such as 'Tag.*'; the Long suites run only when named
#   -u  run under a command, such as valgrind
#
# The default is every row of common/transports.cc, and "other": tests that take no transport.
set -u

program=test/gtest/gtest_ucp
pattern='*'
under=()
while getopts p:f:u: option; do
    case $option in
    p) program=$OPTARG ;;
    f) pattern=$OPTARG ;;
    u) read -ra under <<<"$OPTARG" ;;
    *) exit 2 ;;
    esac
done
shift $((OPTIND - 1))

long='Long*'
[[ $pattern == Long* ]] && long=
table=$("$program" --transports) || exit 1
mapfile -t names < <(cut -d' ' -f1 <<<"$table")
(($# > 0)) || set -- other "${names[@]}"

failed=()
for name; do
    launcher=()
    filter="$pattern/$name-$long"
    if [[ $name == other ]]; then
        filter="$pattern-$long$(printf ':*/%s' "${names[@]}")"
    elif grep -qxF "$name simulated" <<<"$table"; then
        launcher=(env WEFT_TEST_ADAPTER=1 "${WEFT:-bin/weft}" sim)
    elif ! grep -qxF "$name native" <<<"$table"; then
        echo "run.sh: no transport '$name'. Choose from: other ${names[*]}" >&2
        exit 2
    fi
    echo "== $name"
    "${launcher[@]}" "${under[@]}" "$program" --gtest_brief=1 --gtest_filter="$filter" ||
        failed+=("$name")
done

if ((${#failed[@]} > 0)); then
    echo "failed on: ${failed[*]}"
    exit 1
fi
