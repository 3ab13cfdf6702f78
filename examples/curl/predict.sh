#!/bin/sh
# Sends an image file to a daemon that runs with --http unix:SOCKET: predict.sh SOCKET MODEL FILE
set -eu

curl --silent --show-error --fail-with-body --unix-socket "$1" --data-binary "@$3" \
    "http://localhost/v1/models/$2:predict"
