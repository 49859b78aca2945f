#!/bin/sh
# A Slurm site of a login node and two compute nodes, which lives until standard input closes.
# Run it as the first process of new network, mount, UTS and PID namespaces, as conftest.py does:
# it then reaches nothing outside them, and its end ends all that it started.
set -eu
[ $$ = 1 ] || { echo "This must be the first process of its own namespaces." >&2; exit 1; }
site=/run/site
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
# Each node has its own /run/local, for TMPDIR, and its own /dev/shm. All else is shared.
mkdir -p $site/state /run/local
cd $site

hostname login
printf '127.0.0.1 localhost\n10.77.0.1 login\n10.77.0.11 node1\n10.77.0.12 node2\n' > hosts
mount --bind hosts /etc/hosts
ip link set lo up
ip link add switch type bridge
ip address add 10.77.0.1/24 dev switch
ip link set switch up

cat > slurm.conf <<EOF
ClusterName=site
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket=$site/munge.socket
StateSaveLocation=$site/state
SlurmdSpoolDir=$site/spool-%n
TmpFS=$site/tmp-%n
SlurmctldPidFile=$site/slurmctld.pid
SlurmdPidFile=$site/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
KillWait=2
NodeName=node[1-2] CPUs=1
PartitionName=all Nodes=ALL Default=YES State=UP
EOF
# Version 1 does nothing until it is used, and nothing here uses it.
echo CgroupPlugin=cgroup/v1 > cgroup.conf
export SLURM_CONF=$site/slurm.conf

head -c 128 /dev/urandom > munge.key
chmod 600 munge.key
munged --key-file=$site/munge.key --socket=$site/munge.socket --pid-file=$site/munged.pid \
    --log-file=$site/munged.log --seed-file=$site/munged.seed
slurmctld -D >&2 &

for number in 1 2; do
    node=node$number
    mkdir spool-$node tmp-$node
    ip netns add $node
    ip link add to-$node type veth peer name eth0 netns $node
    ip link set to-$node master switch up
    ip -n $node address add 10.77.0.1$number/24 dev eth0
    ip -n $node link set eth0 up
    ip -n $node link set lo up
    ip netns exec $node unshare --uts --ipc sh -c \
        "hostname $node && mount -t tmpfs tmpfs /dev/shm && mount -t tmpfs tmpfs /run/local &&
        exec slurmd -D" >&2 &
done

echo started
read -r _ || true
