#!/bin/bash
# The guest's first process: guest.sh KERNEL_TREE COMMAND...

set_up() {
    mount -t proc proc /proc
    mount -t sysfs sysfs /sys
    mount -t devtmpfs dev /dev
    mkdir /dev/shm /dev/pts
    mount -t tmpfs shm /dev/shm
    mount -t devpts pts /dev/pts
    ln -s /proc/self/fd /dev/fd
    stty -onlcr

    # The kernel loads most modules by itself, once it knows where they are.
    printf '#!/bin/bash\nexec %q -d %q "$@"\n' "$(command -v modprobe)" "$1" >/run/modprobe
    chmod +x /run/modprobe
    echo /run/modprobe >/proc/sys/kernel/modprobe
    /run/modprobe -a crc32_generic ib_uverbs rdma_rxe

    # Programs expect to write there, and the build may lie there too.
    mkdir /run/upper /run/work
    mount -t overlay -o lowerdir=/tmp,upperdir=/run/upper,workdir=/run/work tmp /tmp

    hostname localhost
    ip link set lo up
    echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
    ip link add wire0 mtu 9000 up type veth peer name wire1 mtu 1500
    ip link set wire1 up
    for i in 0 1; do
        ip address add 192.0.2.$((i + 1))/24 dev wire$i
        rdma link add rxe$i type rxe netdev wire$i
    done
}

export HOME=/tmp
ulimit -l unlimited -n 8192
(
    set -e
    set_up "$1"
    exec "${@:2}"
)
echo $? >/run/shared/status
busybox poweroff -f
