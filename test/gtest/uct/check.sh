#!/bin/sh
# Runs the suite of the transport interface. Start it in the build directory; it takes the
# arguments of run.sh.
export WEFT_MODULE_DIR="$PWD/lib/weft"
exec "$(dirname "$0")/../run.sh" -p test/gtest/gtest_uct "$@"
