#!/bin/bash
# make-deb.sh VERSION PREFIX BINDIR MANDIR [OUTPUT-DIRECTORY]: packs the build in the current
# directory as a Debian package. `make deb` supplies the arguments.
set -euo pipefail
umask 022

version=$1 prefix=$2 bindir=$3 mandir=$4 output=$(realpath "${5:-.}")
if [[ $prefix == /usr || $prefix == /usr/local || $prefix == / ]]; then
    echo "A package in $prefix would take the place of UCX for every program." \
        "Configure with a prefix of its own, such as /opt/weft." >&2
    exit 1
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
tree=$scratch/debian/weft
"${MAKE:-make}" --silent install-strip DESTDIR="$tree" >/dev/null
find "$tree" -name '*.la' -delete

# The command and its manual go on the usual paths. The library stays off them.
mkdir -p "$tree"/{DEBIAN,usr/bin,usr/share/man/man1,usr/share/doc/weft}
ln -sr "$tree$bindir/weft" "$tree/usr/bin/"
ln -sr "$tree$mandir"/man1/* "$tree/usr/share/man/man1/"
install -m 644 "$(dirname "$0")/../../LICENSE" "$tree/usr/share/doc/weft/copyright"

cd "$scratch"
touch debian/control
mapfile -t binaries < <(find "$tree$prefix" -type f -exec grep -lm1 -a $'^\x7fELF' {} +)
depends=$(dpkg-shlibdeps -O --warnings=0 "${binaries[@]}")

cat >"$tree/DEBIAN/control" <<EOF
Package: weft
Version: $version
Architecture: $(dpkg --print-architecture)
Maintainer: ${DEBFULLNAME:-The Weft authors} <${DEBEMAIL:-root@localhost}>
Section: net
Priority: optional
Installed-Size: $(du -sk "$tree" | cut -f1)
Depends: ${depends#*=}
Suggests: ibverbs-providers, fuse3
Description: communication library with the UCP interface
 Runs Open MPI, MPICH and other UCP programs, unmodified, over shared memory,
 TCP, UDP and RDMA. It installs in $prefix and leaves the system's UCX alone:
 a program uses it when started with "weft run".
EOF
dpkg-deb --root-owner-group -Zgzip --build "$tree" "$output"
