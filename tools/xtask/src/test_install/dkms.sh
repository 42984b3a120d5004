#!/bin/sh
# Runs in the guest that dkms.rs boots. Follows docs/install.md, and prints the state after each step.
set -eu
version=$1

state() {
    status=$(dkms status)
    file=$(modinfo --filename vmpl 2>/dev/null) || file=none
    device=$(stat --format=%a /dev/vmpl 2>/dev/null) || device=none
    echo "$1: status [$status], file $file, device $device"
}

as_user() {
    setpriv --reuid=user --regid=user --clear-groups "$@"
}

# As the kernel's package does. DKMS learns from its output that modules are compressed.
depmod
state boot
dkms install "vmpl/$version" >&2
state install
modprobe vmpl
state modprobe

cat >/tmp/policy.toml <<END
version = 1
[syscalls]
default = "allow"
rule = [{ names = ["mkdir", "mkdirat"], action = "deny" }]
END
as_user vmpl run -- /bin/echo hi
as_user vmpl run --policy /tmp/policy.toml -- mkdir /tmp/denied || echo "mkdir: status $?"
as_user mkdir /tmp/denied

dkms remove "vmpl/$version" --all >&2
state remove
