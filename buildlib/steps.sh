# shellcheck shell=bash
# The steps that contrib/demo.sh and contrib/test.sh are made of. All output goes under build/.

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
out=${WEFT_BUILD_DIR:-$root/build}
mkdir -p "$out/logs"
out=$(realpath "$out")
jobs=$(nproc)

# install_packages GROUP-PATTERN: those of packages.txt that are missing.
install_packages() {
    local package missing=() sudo=()
    if ! command -v apt-get >/dev/null; then
        echo "This is not Debian: install the equivalents of buildlib/packages.txt yourself."
        return 0
    fi
    while read -r package; do
        dpkg-query -Wf '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
            missing+=("$package")
    done < <(awk "/^($1) /"' { for (i = 2; i <= NF; i++) print $i }' "$root/buildlib/packages.txt")
    ((${#missing[@]} > 0)) || return 0
    echo "Installing ${missing[*]}"
    ((EUID == 0)) || sudo=(sudo)
    local apt=("${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600)
    "${apt[@]}" update
    "${apt[@]}" install --yes --no-install-recommends "${missing[@]}" >"$out/logs/apt.log"
}

# step NAME COMMAND...: prints one line, and the end of the command's output if it failed.
step() {
    local name=$1 log=$out/logs/${1// /-}.log start=$SECONDS
    shift
    if "$@" >"$log" 2>&1 </dev/null; then
        printf '%-36s ok     %4d s\n' "$name" $((SECONDS - start))
    else
        printf '%-36s FAILED %4d s, see %s\n' "$name" $((SECONDS - start)) "$log"
        tail -n 150 "$log"
        return 1
    fi
}

# configure_tree NAME SOURCES OPTION...: after the first time, make keeps a tree up to date.
configure_tree() {
    local tree=$out/$1 sources=$2
    shift 2
    [[ -f $sources/Makefile.in ]] || "$sources/autogen.sh" || return
    [[ -f $tree/Makefile ]] || (mkdir -p "$tree" && cd "$tree" && "$sources/configure" "$@")
}

# make_in NAME ARGUMENT...
make_in() {
    make --no-print-directory -j"$jobs" -C "$out/$1" "${@:2}"
}
