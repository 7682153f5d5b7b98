#!/bin/bash
# lint.sh CHECK [TREE]: runs one linter on the whole project. Only "tidy" needs TREE, a build
# directory with a compile_commands.json, as `bear -- make check TESTS=` leaves one.
set -euo pipefail

tree=$(realpath "${2:-.}")
cd "$(dirname "$0")/.."

# files PATTERN...
files() {
    local pattern
    for pattern; do
        find .ci autogen.sh buildlib contrib docs src test -path buildlib/aux -prune -o \
            -type f -name "$pattern" -print
    done
}

case ${1-} in
format)
    files '*.[ch]' '*.cc' '*.java' | xargs clang-format --dry-run --Werror
    ;;
tidy)
    # Files that scripts compile borrow a neighbour's flags, and need these beyond them.
    extra=(-w "-I$PWD/src" "-I$PWD/test/gtest")
    read -ra mpi < <(pkg-config --cflags ompi-c)
    extra+=("${mpi[@]}")
    files '*.cc' '*.c' |
        xargs -P "$(nproc)" -n 1 clang-tidy --quiet -p "$tree" "${extra[@]/#/--extra-arg=}" 2>&1 |
        sed '/^[0-9]* warnings\? generated.$/d'
    ;;
shell)
    files '*.sh' '*.tap' run | xargs shellcheck --external-sources
    ;;
python)
    files '*.py' | xargs pyflakes3
    ;;
manual)
    complaints=$(files '*.[1-8]' | xargs -n 1 groff -t -man -ww -z 2>&1)
    echo "$complaints"
    [[ -z $complaints ]]
    ;;
*)
    echo "usage: $0 format|shell|python|manual, or $0 tidy TREE" >&2
    exit 2
    ;;
esac
