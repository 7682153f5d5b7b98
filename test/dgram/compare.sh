#!/bin/bash
# Measures udp beside a bare GSO loop and libfabric's udp;ofi_rxd, on a loopback interface of its
# own with MTU 1500. `make compare-udp` runs it in the build directory. The contenders alternate,
# and each line is the median of ROUNDS (7) figures or paired ratios.
#
# "whole" trains cross as one buffer, as between adapters that offload; "cut" ones are split into
# packets first, so that the firewall's 1% is of packets and not of trains.
set -euo pipefail

if [[ ${1-} != inside ]]; then
    exec unshare --map-root-user --net "$0" inside
fi
PATH=$PATH:/usr/sbin
ip link set lo up mtu 1500

weft() {
    bin/weft perf -x udp -r1 -t100 --json "$@" | sed -E 's/.*"value": ([0-9.]+).*/\1/'
}

rpc() {
    weft rpc -s 32k -w 32
}

lossy() {
    nft 'add table ip t; add chain ip t c { type filter hook input priority 0; }
        add rule ip t c meta l4proto udp numgen random mod 100 < 1 drop'
    "$@"
    nft delete table ip t
}

figures=$(for ((round = 0; round < ${ROUNDS:-7}; round++)); do
    ip link set lo gso_max_segs 65535
    echo -n "$(test/dgram/gso) $(rpc) $(lossy rpc) $(test/dgram/rxd rpc) "
    echo -n "$(weft tag_lat) $(test/dgram/rxd latency) "
    ip link set lo gso_max_segs 1
    echo "$(test/dgram/gso) $(rpc) $(lossy rpc)"
done)
python3 -c '
import statistics, sys
rounds = [[float(word) for word in line.split()] for line in sys.stdin]
for name, a, b in [("whole: udp / bare GSO, Gb/s", 1, 0), ("whole: 1% loss / none, Gb/s", 2, 1),
                   ("whole: udp / rxd, Gb/s", 1, 3), ("8 bytes: udp / rxd, us", 4, 5),
                   ("cut: udp / bare GSO, Gb/s", 7, 6), ("cut: 1% loss / none, Gb/s", 8, 7),
                   ("cut: udp / rxd, Gb/s", 7, 3)]:
    figures = zip(*((row[a], row[b], row[a] / row[b]) for row in rounds))
    print("{:30}{:8.2f} /{:7.2f}   ratio {:.2f}".format(name, *map(statistics.median, figures)))
' <<<"$figures"
