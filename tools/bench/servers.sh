#!/bin/sh
# `servers.sh NAME PORT` becomes a server for clients.c.
set -eu
mkdir "$SCRATCH/$2"
cd "$SCRATCH/$2"
case $1 in
redis)
    # The servers of the other configurations wait meanwhile, and should do so quietly.
    exec redis-server --bind 127.0.0.1 --port "$2" --save '' --hz 1 --logfile /dev/null
    ;;
nginx)
    printf %4096s end >page
    cat >nginx.conf <<END
daemon off; master_process off; pid pid; events {}
http {
    client_body_temp_path temp; fastcgi_temp_path temp; proxy_temp_path temp;
    scgi_temp_path temp; uwsgi_temp_path temp;
    access_log off; keepalive_requests 1000000000; keepalive_timeout 1h; client_header_timeout 1h;
    server { listen 127.0.0.1:$2; root .; }
}
END
    exec nginx -p "$PWD" -c nginx.conf -e stderr
    ;;
esac
