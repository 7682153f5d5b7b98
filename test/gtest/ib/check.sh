#!/bin/bash
# Runs the RDMA module's own suites, each on the fabric that it needs. Start it in the build
# directory. Arguments go to googletest.
set -u
export WEFT_MODULE_DIR=$PWD/lib/weft
arguments=("$@")
failed=0

# on FILTER SIM-OPTION...
on() {
    echo "== $*"
    "${WEFT:-bin/weft}" sim "${@:2}" test/gtest/gtest_ib --gtest_brief=1 --gtest_filter="$1" \
        "${arguments[@]}" || failed=1
}

on 'Psn.*:Gga.*' --mtu 256,512,1024,2048,4096 --one-card
on 'Doorbell.*:Traffic.*:Errors.*:Dc.*:Cards.*:Cache.*:Failover.*:Rails.*' --mtu 1024,1024
on 'Silence.*' --adapters 2
on 'Errors.*:Dc.Shares*:Traffic.Gathers*:Doorbell.Is*:Failover.Moves*:Footprint.*' --roce --adapters 2
WEFT_TEST_NO_WC=1 on 'Doorbell.*' --without wc
on 'Memlock.*' --memlock 64k
exit $failed
