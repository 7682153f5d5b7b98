#!/bin/sh
# Runs the scenarios. Start it in the build directory; it takes the arguments of run.sh.
[ $# -gt 0 ] || set -- other shm tcp udp rc_mlx5
exec "$(dirname "$0")/../run.sh" -p test/gtest/gtest_scenarios "$@"
