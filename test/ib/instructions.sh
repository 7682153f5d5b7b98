#!/bin/bash
# Counts the instructions of an 8-byte tag send and its receive, on the software adapter, in Weft
# and in each UCX whose library directory is given. Start it in the build directory.
# PROFILE names a file for the last profile.
set -eu -o pipefail

source=$(realpath "$(dirname "$0")/../..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cc -O2 -g -D_GNU_SOURCE -I"$source/src" -o "$scratch/instructions" \
    "$source/test/ib/instructions.c" -Llib -lucp

# count LIBRARY-DIRECTORY TRANSPORT BURST
count() {
    local messages
    messages=$(UCX_TLS=$2 UCX_NET_DEVICES=mlx5_0:1 UCX_IB_MLX5_DEVX=n UCX_LOG_LEVEL=error \
        LD_LIBRARY_PATH=$1 bin/weft sim valgrind -q --tool=callgrind --collect-atstart=no \
        --log-file="$scratch/log" --callgrind-out-file="$scratch/profile" "$scratch/instructions" "$3")
    # The program's own instructions are left out.
    callgrind_annotate --threshold=100 --auto=no "$scratch/profile" | tee "${PROFILE:-/dev/null}" |
        awk -v messages="$messages" '{ gsub(",", "", $1) }
            /PROGRAM TOTALS/ { total = $1 }
            /%/ && /instructions\.c:|control\.h:/ { total -= $1 }
            END { printf "%.0f", total / messages }'
}

for transport in ${TRANSPORTS:-rc_x dc_x}; do
    for burst in ${BURSTS:-1 16}; do
        ours=$(count "$PWD/lib" "$transport" "$burst")
        echo -n "$transport, $burst at a time: Weft $ours"
        for library; do
            theirs=$(count "$library" "$transport" "$burst")
            awk "BEGIN { printf \"; %s %d (%.2fx)\", \"$library\", $theirs, $ours / $theirs }"
        done
        echo
    done
done
