#!/bin/sh
# Installs packages into `deps`. The guest finds this machine's loopback at 10.0.2.2.
exec vmpl run -p policy.toml --share .:scratch --changes ../review --net-open 8000 --timeout 30m -- \
    /usr/bin/python3 -m pip install --no-cache-dir --disable-pip-version-check --target deps \
    --index-url http://10.0.2.2:8000/simple --trusted-host 10.0.2.2 "$@"
