#!/bin/sh
# Makes three hosts of namespaces, and keeps them until its input ends. It runs in the namespaces
# of the first, `head`. Each host has its own name, /tmp and /dev/shm, and two networks: 10.1.0.0
# for the job, and 10.2.0.0 for the hub. `left` and `right` also have skewed clocks.
#
# usage: hosts.sh FOLDER INSTALLED...
# FOLDER is /tmp/run on head. INSTALLED are the entries of /tmp that every host must have.
set -eu
PATH=$PATH:/usr/sbin:/sbin
folder=$1
shift

own_directories() {
    mount -t tmpfs tmpfs /mnt
    mkdir /mnt/run
    for entry in "$@"; do
        mkdir "/mnt/$entry"
        mount --rbind "/tmp/$entry" "/mnt/$entry"
    done
    [ "$HOST" != head ] || mount --bind "$folder" /mnt/run
    mount --rbind /mnt /tmp
    mount -t tmpfs tmpfs /dev/shm
    mount -t sysfs sysfs /sys
    hostname "$HOST"
    ip link set lo up
}

if [ "${HOST:=head}" != head ]; then
    own_directories "$@"
    # The processor's counter is the same in every namespace. Without this file, ranks go by the
    # monotonic clock, which is not.
    mount -t tmpfs tmpfs /sys/devices/system/clocksource
    echo $$
    exec sleep infinity
fi

printf '127.0.0.1 localhost\n10.1.0.1 head\n10.1.0.2 left\n10.1.0.3 right\n' >"$folder/hosts"
mount --bind "$folder/hosts" /etc/hosts
for net in 1 2; do
    ip link add "switch$net" up type bridge
    ip link add "head$net" up master "switch$net" type veth peer "net$net"
    ip link set "net$net" up
    ip address add "10.$net.0.1/24" dev "net$net"
done
number=2
for host in left right; do
    mkfifo "$folder/$host.pipe"
    HOST=$host unshare --net --mount --uts --ipc --time --monotonic "${number}0000" --fork \
        "$0" "$folder" "$@" >"$folder/$host.pipe" &
    read -r pid <"$folder/$host.pipe"
    echo "$pid" >"$folder/$host.pid"
    for net in 1 2; do
        ip link add "$host$net" up master "switch$net" type veth peer "net$net" netns "$pid"
        nsenter --target "$pid" --net ip address add "10.$net.0.$number/24" dev "net$net"
        nsenter --target "$pid" --net ip link set "net$net" up
    done
    number=$((number + 1))
done
own_directories "$@"
echo ready
# As the first process of its namespace, this reaps orphans, and takes all others along.
cat >/dev/null
