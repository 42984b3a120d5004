#!/bin/sh
exec vmpl run -p policy.toml --share .:ro --publish 8080:8000 -- /usr/bin/python3 -m http.server -d www 8000
