#!/bin/bash
# carried.sh PID [TRANSPORT]: the bytes that a process has received, by Weft's counters.
"$WEFT" vfs dump --json "$1" 2>/dev/null | jq --slurp --arg transport "${2-}" '
    [.. | objects | select(.peer_name and (.transport | startswith($transport))) |
        .bytes_received] | add // 0'
