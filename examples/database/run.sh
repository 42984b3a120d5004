#!/bin/sh
# Adds entries.csv to the ledger. Its arguments are for `provision`, such as the emulator's --root.
set -e

# The owner, once.
if [ ! -e ledger.bundle ]; then
    [ -e db.key ] || (umask 077; head -c 32 /dev/urandom >db.key)
    [ -e owner.key ] || vmpl enclave keygen -o owner.key >/dev/null
    sed "s/OWNER/$(vmpl enclave keygen --public owner.key)/" policy.toml >ledger.toml
    vmpl enclave build ledger.toml -o ledger.bundle >&2
fi

# The operator, who has only ledger.bundle and data/.
vmpl enclave run ledger.bundle --listen 7000 --timeout 5m &
trap 'kill $! 2>/dev/null' EXIT

# The owner, from anywhere.
vmpl enclave provision 127.0.0.1:7000 --bundle ledger.bundle --key owner.key \
    --secret db-key=db.key --secret entries=entries.csv "$@"
wait $!
trap - EXIT
