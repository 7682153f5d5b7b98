#!/bin/sh
# The tests that use threads, which `make check-threads` runs under ThreadSanitizer.
exec "$(dirname "$0")/gtest/run.sh" -f '*Thread*'
