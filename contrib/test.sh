#!/bin/bash
# Installs what is missing, then builds and tests Weft. Name some of these to run only them:
#
#   plain   the build that users get: every test, MPI jobs and packages included
#   asan    under AddressSanitizer and UBSan, built from the release tarball
#   tsan    the thread tests under ThreadSanitizer
#   lint    format, clang-tidy, shell, Python and manual pages
set -u

# shellcheck source=buildlib/steps.sh
. "$(dirname "$0")/../buildlib/steps.sh"

passed=0 failed=0 skipped=0

# A step that is not itself a test still counts when it fails.
required() {
    step "$@" || { failed=$((failed + 1)) && false; }
}

# suite TREE TARGET
suite() {
    local status=0 its_passed its_failed its_skipped
    find "$out/$1" -name '*.trs' -delete
    step "$1 tests" make_in "$1" "$2" VERBOSE=yes || status=1
    read -r its_passed its_failed its_skipped < <(
        find "$out/$1" -name '*.trs' -exec awk -f "$root/buildlib/count.awk" {} +)
    grep -r --include='*.trs' '^:test-result: [FES]' "$out/$1" |
        sed "s|^$out/|    |; s|.trs::test-result||"
    passed=$((passed + its_passed))
    failed=$((failed + (its_failed > 0 ? its_failed : status)))
    skipped=$((skipped + its_skipped))
}

# Debian has no Spark. Without one, the plugin's tests are reported as skipped.
provide_spark() {
    [[ ! ${SPARK_HOME-} ]] && command -v micromamba >/dev/null || return 0
    [[ -d $out/spark ]] ||
        micromamba create -qy -p "$out/spark" -c conda-forge pyspark=4.1.2 || return
    SPARK_HOME=$(find "$out/spark/lib" -maxdepth 3 -type d -name pyspark) && export SPARK_HOME
}

# Bear notes the compiler's commands for clang-tidy.
compile_plain() {
    configure_tree plain "$root" --enable-werror &&
        bear --append --output "$out/plain/compile_commands.json" -- \
            make -j"$jobs" -C "$out/plain" check TESTS=
}

build_plain() {
    [[ ${plain_status-} ]] || { required "plain build" compile_plain; plain_status=$?; }
    return "$plain_status"
}

# Building from the tarball also proves that it is complete.
compile_asan() {
    configure_tree plain "$root" --enable-werror && make_in plain distdir distdir=../release &&
        configure_tree asan "$out/release" --enable-werror --enable-sanitizer=address,undefined \
            CFLAGS='-O1 -g' && make_in asan check TESTS=
}

compile_tsan() {
    configure_tree tsan "$root" --enable-sanitizer=thread CFLAGS='-O1 -g' &&
        make_in tsan thread-tests
}

lint() {
    required "lint $1" "$root/buildlib/lint.sh" "$@" && passed=$((passed + 1))
}

(($# > 0)) || set -- plain asan tsan lint
for stage; do
    [[ $stage =~ ^(plain|asan|tsan|lint)$ ]] || { sed -n '2,7s/^# \?//p' "$0" && exit 2; }
done
install_packages '[a-z]+' || exit
[[ " $* " != *" plain "* ]] || required "get Spark" provide_spark

for stage; do
    case $stage in
    plain) build_plain && suite plain check ;;
    asan) required "asan build" compile_asan && suite asan check ;;
    tsan) required "tsan build" compile_tsan && suite tsan check-threads ;;
    lint)
        for linter in format shell python manual; do lint "$linter"; done
        build_plain && lint tidy "$out/plain"
        ;;
    esac
done

echo "$passed passed, $failed failed, $skipped skipped"
((failed == 0))
