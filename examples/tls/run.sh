#!/bin/sh
set -e
vmpl enclave build policy.toml -o tls.bundle >&2
exec vmpl enclave run tls.bundle --publish 8443:8443
