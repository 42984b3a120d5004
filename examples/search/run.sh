#!/bin/sh
set -e
vmpl enclave build policy.toml -o search.bundle >&2
exec vmpl enclave serve search.bundle --listen 7000
