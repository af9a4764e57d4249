#!/bin/bash
# What tests/under-systemd runs in its virtual machine. The first check that fails ends it.
[[ $0 == /trial/systemd_guest.sh ]] || exit 2
exec >/dev/ttyS0 2>&1
set -euo pipefail
trap 'echo "line $LINENO failed: $BASH_COMMAND"; journalctl --no-pager -n 40' ERR
trap 'systemctl --force --force reboot' EXIT
cd /trial
export MUSTER_TOKEN_FILE=/etc/muster/operator.token

unit() { systemctl show --value --property "$1" musterd; }
differs() { [[ $(unit "$1") != "$2" ]]; }
fails() { if "$@"; then return 1; fi; }
eventually() {
    for _ in {1..240}; do
        if "$@" &>/dev/null; then return; fi
        sleep 0.5
    done
    return 1
}
add_tenant() {
    echo "of-$1" >"/etc/muster/$1.token"
    printf '[tenants.%s]\ntoken_file = "%s.token"\n' "$1" "$1" >>/etc/muster/muster.toml
    systemctl reload musterd
    eventually env MUSTER_TOKEN="of-$1" muster job list
}

echo "== installing starts nothing"
dpkg --install ./*.deb
[[ $(unit ActiveState) == inactive && $(unit UnitFileState) == disabled ]]
[[ $(stat -c '%U %G %a' $MUSTER_TOKEN_FILE) == 'root muster 640' ]]

echo "== the hardened unit serves with io_uring, on a host that is large enough"
sed -i 's/^#expect_ranks/expect_ranks/' /etc/muster/muster.toml
sysctl --quiet --system
systemctl enable --now musterd
first=$(unit MainPID)
[[ $(stat -c %U "/proc/$first") == muster ]]
eventually sh -c 'journalctl -u musterd | grep "ready.*uring"'
fails sh -c 'journalctl -u musterd | grep -E "falls short|a note on the host"'

echo "== a reload applies a tenant, and fails on a bad file"
add_tenant vision
echo nonsense >>/etc/muster/muster.toml
fails systemctl reload musterd
sed -i '$d' /etc/muster/muster.toml

echo "== a parked rank lives through a new package and an upgrade"
validate='\x00\xce\xf7\x85\x3c' one='\x01\0\0\0\0\0\0\0'
exec {rank}<>/dev/tcp/127.0.0.1/29500
printf %b "$validate" '\x06' "$one" "$one" k >&"$rank"
eventually sh -c "muster job show 29500 --json | grep '\"waiters\": *1'"
dpkg --install ./*.deb
[[ $(unit MainPID) == "$first" ]]
muster upgrade
eventually test ! -e "/proc/$first"
[[ $(readlink "/proc/$(unit MainPID)/exe") == /usr/bin/musterd ]]
printf %b "$validate" '\x01' "$one" k "$one" v >/dev/tcp/127.0.0.1/29500
[[ $(timeout 60 od -An -N1 -tx1 <&"$rank") == ' 00' ]]

echo "== the new process feeds the watchdog, and reloads"
eventually differs WatchdogTimestampMonotonic "$(unit WatchdogTimestampMonotonic)"
add_tenant speech
[[ $(unit ActiveState) == active && $(unit NRestarts) == 0 ]]

echo "== a killed server comes back"
kill -KILL "$(unit MainPID)"
eventually differs NRestarts 0
eventually muster job list
systemctl stop musterd
[[ $(unit Result) == success ]]

echo "== runc serves with io_uring under the seccomp profile"
mkdir image
mount --bind / image
cat >config.json <<EOF
{
  "ociVersion": "1.0.2",
  "root": {"path": "image", "readonly": true},
  "process": {
    "args": ["musterd", "--io", "uring"], "cwd": "/", "env": ["PATH=/usr/bin"],
    "user": {"uid": 65532, "gid": 65532}
  },
  "mounts": [
    {"destination": "/proc", "type": "proc", "source": "proc"},
    {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"}
  ],
  "linux": {"namespaces": [{"type": "pid"}, {"type": "mount"}], "seccomp": $(<seccomp.json)}
}
EOF
for no_new_privileges in false true; do
    sed -i "s/\"process\": {.*/\"process\": {\"noNewPrivileges\": $no_new_privileges,/" config.json
    runc run muster </dev/null &
    eventually muster job list
    runc exec muster sh -c 'kill -HUP 1' </dev/null
    runc exec muster muster drain </dev/null
    runc kill muster TERM
    wait $!
done

echo "== purging stops the server"
systemctl start musterd
dpkg --purge muster-server muster
[[ $(unit ActiveState) == inactive && ! -e $MUSTER_TOKEN_FILE ]]
echo "every check passed"
