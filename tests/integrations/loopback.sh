# Usage, as root: bash loopback.sh COMMAND...
# Ray looks for cloud metadata servers and for its outward address as it starts. Here it does neither, and
# has no network but loopback in any case.
set -eu
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
echo '{}' >"$scratch/ray_bootstrap_config.yaml"
env -u RAY_ADDRESS HOME="$scratch" RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 GLOO_SOCKET_IFNAME=lo \
  unshare --net --uts bash -ec 'hostname localhost; ip link set lo up; exec "$@"' - "$@"
