#!/bin/sh
# Stands in for ssh on the hosts of hosts.sh. Like ssh, it passes no environment on. With
# KILL_AT_END, all that the command has started is killed when it ends, as by a batch system.
while [ "${1#-}" != "$1" ]; do shift; done
host=$1
shift
exec nsenter --target "$(cat "/tmp/run/$host.pid")" --net --mount --uts --ipc --time \
    ${KILL_AT_END:+unshare --pid --fork --mount-proc} \
    env -i HOME=/tmp/run PATH="$PATH" UCX_TLS="$UCX_TLS" sh -c "$*"
