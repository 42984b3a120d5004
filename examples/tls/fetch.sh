#!/bin/sh
# Fetches the page, but only from the enclave. Its arguments are for `verify`, such as the emulator's --root.
set -e
get() {
    page=$1
    shift
    printf 'GET /%s HTTP/1.0\r\n\r\n' "$page" | openssl s_client -connect 127.0.0.1:8443 -ign_eof "$@"
}

# Nothing is trusted yet.
get evidence.json >first.txt 2>/dev/null
openssl x509 -in first.txt -out cert.pem
sed -n '/^{/,/^}/p' first.txt >evidence.json
hash=$(openssl x509 -in cert.pem -outform DER | openssl dgst -sha512 -r | cut -c -128)
vmpl verify evidence.json --bundle tls.bundle --nonce "$hash" "$@" >&2

# From here on, that certificate is the only one that is.
get index.html -quiet -CAfile cert.pem -no-CApath -no-CAstore -verify_return_error -verify_quiet
