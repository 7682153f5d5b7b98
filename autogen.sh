#!/bin/sh
# Generates configure and Makefile.in in a git checkout. A release tarball already has them.
cd "$(dirname "$0")" && mkdir -p buildlib/aux && exec autoreconf --install
