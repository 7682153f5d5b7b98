#!/bin/bash
# Boots Debian's kernel in QEMU and runs a command there, in the current directory, with two
# Soft-RoCE devices on the ends of a veth pair: rxe0 with MTU 4096 and rxe1 with MTU 1024. The
# guest sees this host's files read-only and has no network beyond itself. Needs no root and no KVM.
#
#   boot.sh COMMAND...
#
#   SOFTROCE_KERNEL   a kernel package, or one that depends on it (linux-image-6.12-amd64); it is
#                     downloaded and unpacked under ./softroce, and not installed
#   SOFTROCE_TIMEOUT  seconds (3600)
set -euo pipefail

here=$(dirname "$(realpath "$0")")
package=${SOFTROCE_KERNEL:-linux-image-6.12-amd64}
tree=$PWD/softroce/$package
PATH=$PATH:/usr/sbin:/sbin

for tool in qemu-system-x86_64 busybox depmod rdma nft; do
    if ! command -v $tool >/dev/null; then
        echo "$tool is missing: install qemu-system-x86 busybox-static kmod iproute2 nftables" >&2
        exit 77
    fi
done

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

if [[ ! -e $tree/unpacked ]]; then
    image=$(apt-cache depends "$package" | sed -n 's/^ *Depends: \(linux-image-.*\)/\1/p')
    (cd "$scratch" && apt-get download "${image:-$package}")
    mkdir -p "$tree"
    dpkg-deb --extract "$scratch"/*.deb "$tree"
    [[ -e $tree/lib ]] || ln -s usr/lib "$tree/lib"
    depmod -b "$tree" "$(basename "$tree"/lib/modules/*)"
    touch "$tree/unpacked"
fi
version=$(basename "$tree"/lib/modules/*)

# The first file system holds only what it takes to mount the host's.
mkdir -p "$scratch"/initramfs/{host,modules} "$scratch/shared"
cp "$(command -v busybox)" "$scratch/initramfs/"
count=100
for module in $(modprobe -d "$tree" -S "$version" -a --show-depends virtio_pci 9pnet_virtio 9p |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }'); do
    xz --decompress --stdout --force "$module" >"$scratch/initramfs/modules/$count.ko"
    count=$((count + 1))
done
cat >"$scratch/initramfs/init" <<'END'
#!/busybox sh
for module in /modules/*; do /busybox insmod "$module"; done
options=trans=virtio,version=9p2000.L,msize=512000
/busybox mount -t 9p -o $options,ro,cache=loose host /host
/busybox mount -t tmpfs run /host/run
/busybox mkdir /host/run/shared
/busybox mount -t 9p -o $options shared /host/run/shared
exec /busybox switch_root /host /bin/bash /run/shared/start
END
chmod +x "$scratch/initramfs/init"
(cd "$scratch/initramfs" && find . | busybox cpio -o -H newc >../initrd 2>/dev/null)
{
    printf 'export PATH=%q\ncd %q\n' "$PATH" "$PWD"
    for name in "${!SOFTROCE_@}"; do
        printf 'export %s=%q\n' "$name" "${!name}"
    done
    printf '%q ' exec "$here/guest.sh" "$tree" "$@"
} >"$scratch/shared/start"

# One processor: with two, programs that poll wait for whichever the host has just descheduled.
timeout --foreground "${SOFTROCE_TIMEOUT:-3600}" qemu-system-x86_64 -accel tcg -cpu max -m 3G \
    -nic none -no-reboot -nodefaults -display none -serial stdio \
    -kernel "$tree/boot/vmlinuz-$version" -initrd "$scratch/initrd" \
    -append 'console=ttyS0 quiet loglevel=2 panic=-1 mitigations=off' \
    -virtfs local,path=/,mount_tag=host,security_model=none,multidevs=remap,readonly=on \
    -virtfs "local,path=$scratch/shared,mount_tag=shared,security_model=none" </dev/null

# QEMU's own status is 0 even if the guest crashed.
exit "$(cat "$scratch/shared/status" || echo 1)"
