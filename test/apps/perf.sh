#!/bin/bash
# Tests `weft perf`: every case with checked data, then the tool's own behaviour, against a library
# that misbehaves on request. TEST_LIBUCP names another libucp to run on than Weft's.
set -u

here=$(dirname "$(realpath "$0")")
weft=$(realpath "${WEFT:?set WEFT to the weft command under test}")
library=${TEST_LIBUCP:-$(dirname "$weft")/../lib/libucp.so.0}
command -v jq >/dev/null || { echo "skipped: jq is missing" && exit 77; }
scratch=$(mktemp -d)
server=''
trap '[[ -z $server ]] || kill "$server"; rm -rf "$scratch"' EXIT
cd "$scratch" || exit
cc -shared -fPIC -D_GNU_SOURCE -I"$here/../../src" -o shim.so "$here/perf_shim.c" \
    -Wl,--no-as-needed "$library" -Wl,-rpath,"$(dirname "$library")" || exit
failures=0

perf() {
    timeout 200 "$weft" perf -r 1 -t 1 -l "$library" "$@" >out 2>err
}

verdict() {
    if (($1 == 0)); then
        echo "ok: ${*:2}"
    else
        echo "FAILED: ${*:2}"
        cat out err
        failures=$((failures + 1))
    fi
}

# gives CONDITION ARGUMENT...: the run succeeds, and jq finds the condition true of its points.
gives() {
    perf --json "${@:2}" && jq -es "$1" out >/dev/null
    verdict $? "${@:2}"
}

# fails STATUS TEXT ARGUMENT...
fails() {
    perf "${@:3}"
    [[ $? == "$1" ]] && grep -qE -- "$2" out err
    verdict $? "${@:3}"
}

measured() {
    gives "length == $1 and all(.results[0].value > 0)" "${@:2}"
}

for transport in shm tcp; do
    measured 22 -x $transport --check -w 4 tag_{lat,rate,burst,bw,bibw} fresh am_{lat,rate,bw} \
        stream_{lat,bw} rpc iov generic put put_bw get get_bw fadd match probe wakeup
    measured 4 -x $transport --check -w 3 idle ring startup memory
done
measured 1 -x tcp --check connect
measured 6 -x shm --check --no-cma --thread-safe --offset 3 -s 77,300001 -w 2 am_bw iov get_bw
measured 2 -x shm --check --allocate put fadd
gives 'length == 4 and all(.results[1] | .library == "bare" and .value > 0)' \
    -x shm --bare -s 8,100k tag_lat tag_bw
gives 'all(.results[1].value > 0)' -x tcp --bare fresh tag_rate
gives 'map(.size) == [0, 1, 2, 3, 4, 7, 8, 1024]' -x shm tag_lat --odd -s '0:8, 1 KiB'
gives '.[0].results[0] | .p50_us > 0 and .p50_us <= .p99_us and .p99_us <= .p999_us' -t 300 tag_lat

shim=(-x shm -l ./shim.so -e)
for case in tag_lat tag_bw am_rate am_bw rpc match probe put get_bw fadd; do
    fails 1 'wrong data' "${shim[@]}" SHIM=corrupt --check -w 8 $case
done
fails 1 'byte 1000 of message 0' "${shim[@]}" SHIM=corrupt --check -s 1001 tag_lat
fails 1 'rank 0 died: Killed' "${shim[@]}" SHIM=die tag_lat
fails 1 'no result in time' "${shim[@]}" SHIM=hang --timeout 1 tag_lat
fails 1 'exited with 9' "${shim[@]}" SHIM=copy --no-cma tag_lat
fails 1 'exited with 5' "${shim[@]}" SHIM=aligned --offset 5 tag_lat
gives '.[0].results[0] | .mtu == 1400 and .retransmissions == 42 and .latency_bound' \
    "${shim[@]}" SHIM=none -w 1 rpc
# Only the sleeping library's cost has a bound that holds on a loaded machine: 500 messages a second.
gives '.[0].results | .[0].value <= 0.0005 and (.[0].ratio * ([.[1:][].value] | max) / .[0].value
    | . > 0.99 and . < 1.01)' "${shim[@]}" SHIM=slow -a ./shim.so -e SHIM=slow -a "$library" -w 4 tag_rate

fails 1 'missing.so: cannot open' -l ./missing.so tag_lat
fails 1 'lacks functions' -l libm.so.6 tag_lat
fails 64 "no case 'nothing'" nothing
for size in '' 8q -1 2g 8:4 1:2:4 '8,' 99999999999999999999; do
    fails 64 '--size' -s "$size"
done
fails 64 'exceed 2 GiB' --check -s 1g -w 64 tag_bw

"$weft" perf -l "$library" -a ./shim.so -e SHIM=die --listen 127.0.0.1:0 >listening &
server=$!
until port=$(grep -oP 'port \K\d+' listening); do
    kill -0 $server && sleep 0.05 || exit
done
client=(-x tcp --connect "127.0.0.1:$port")
fails 1 'rank 1 has gone' "${client[@]}" -a "$library" tag_lat
fails 1 'fewer libraries' "${client[@]}" -a "$library" -a "$library" tag_rate
fails 1 'rank 0 died' "${client[@]}" -l ./shim.so -e SHIM=die tag_lat
measured 3 "${client[@]}" --check --bare tag_lat put connect
kill $server && wait $server
server=''
fails 1 'cannot reach the server' "${client[@]}"

((failures == 0))
