#!/bin/sh
# Generates configure and Makefile.in in a git checkout. A release tarball already has them.
exec autoreconf --install "$(dirname "$0")"
