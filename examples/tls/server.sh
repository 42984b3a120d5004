#!/bin/sh
# Runs in the enclave, whose /tmp is private.
set -e
mkdir /tmp/www
cp index.html /tmp/www
cd /tmp/www
openssl req -x509 -newkey ed25519 -noenc -subj /CN=localhost -keyout ../key.pem -out ../cert.pem 2>/dev/null

# The evidence says: this bundle vouches for the certificate with this hash.
openssl x509 -in ../cert.pem -outform DER | openssl dgst -sha512 -binary >/dev/attestation
cat /dev/attestation >evidence.json

exec openssl s_server -quiet -WWW -accept 0.0.0.0:8443 -key ../key.pem -cert ../cert.pem
