# shellcheck shell=bash
# Sourced by the .tap scripts, which report many results to `make check` in the Test Anything
# Protocol. Moves into a scratch directory that is removed at exit.

scratch=$(mktemp -d)
trap 'cd / && chmod -R u+w "$scratch" && rm -rf "$scratch"' EXIT
cd "$scratch" || exit
count=0 failures=0

# try NAME COMMAND...: one result. The command's output is in $log, and is shown if it fails.
# Its status 77 means that something it needs is missing, which its last line names.
log=$scratch/log
try() {
    local name=$1 start=$SECONDS
    shift
    count=$((count + 1))
    ("$@") >"$log" 2>&1
    local status=$?
    case $status in
    0) echo "ok $count - $name ($((SECONDS - start)) s)" ;;
    77) echo "ok $count - $name # SKIP $(tail -n 1 "$log")" ;;
    *)
        echo "not ok $count - $name (exit status $status)"
        tail -n 60 "$log" | sed 's/^/# /'
        failures=$((failures + 1))
        ;;
    esac
}

# needs COMMAND...: ends the current try as skipped unless all are installed.
needs() {
    local command
    for command; do
        command -v "$command" >/dev/null || { echo "$command is not installed" && exit 77; }
    done
}

finish() {
    echo "1..$count"
    ((failures == 0))
}
