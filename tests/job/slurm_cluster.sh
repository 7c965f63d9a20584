# Usage, as root: [RATES='800mbit 100mbit 600mbit'] bash slurm_cluster.sh COMMAND...
# Runs COMMAND on a private Slurm cluster whose nodes each have their own network, host name and /dev/shm.
# There are two, or else one for each of the RATES, which limit what it sends.
# No route leads out of it, its files go to ./slurm, and its daemons end with COMMAND.
set -eu
[ $$ = 1 ] || exec unshare --pid --fork --kill-child --mount-proc --net --uts bash "$0" "$@"

read -ra rates <<<"${RATES:-none none}"
nodes=${#rates[@]} state=$PWD/slurm
export SLURM_CONF=$state/slurm.conf
mkdir "$state"
mount -t tmpfs none /run
mkdir /run/munge

# The controller sits on the switch between the nodes.
hostname control
printf '%s\n' '127.0.0.1 localhost' '10.9.0.99 control' >"$state/hosts"
for n in $(seq "$nodes"); do echo "10.9.0.$n node$n"; done >>"$state/hosts"
mount --bind "$state/hosts" /etc/hosts
ip -batch - <<END
link set lo up
link add switch up type bridge
address add 10.9.0.99/24 dev switch
END

echo CgroupPlugin=cgroup/v1 >"$state/cgroup.conf"
cat >"$SLURM_CONF" <<END
ClusterName=conduit
SlurmctldHost=control
SlurmUser=root
StateSaveLocation=$state
SlurmctldLogFile=$state/control.log
SlurmdLogFile=$state/%n.log
SlurmdSpoolDir=/run/%n
SlurmdPidFile=/run/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
AuthInfo=cred_expire=5
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=node[1-$nodes] CPUs=8
PartitionName=all Nodes=ALL Default=YES
END
mungekey --keyfile /run/munge/key
munged --force --key-file /run/munge/key --seed-file /run/munge/seed --log-file "$state/munge.log" 2>/dev/null
slurmctld

for n in $(seq "$nodes"); do
  mkdir /run/node$n
  ip netns add node$n
  ip link add port$n up master switch type veth peer name eth0 netns node$n
  nsenter --net=/run/netns/node$n unshare --uts --ipc --mount sh -ec "
    hostname node$n
    mount -t tmpfs none /dev/shm
    ip link set lo up
    ip link set eth0 up
    ip address add 10.9.0.$n/24 dev eth0
    [ ${rates[n - 1]} = none ] || tc qdisc add dev eth0 root tbf rate ${rates[n - 1]} burst 128kb latency 100ms
    slurmd"
done
until [ "$(sinfo --noheader --states=idle --format=%D)" = "$nodes" ]; do sleep 0.2; done
"$@"
