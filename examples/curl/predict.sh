#!/bin/sh
# Sends an image file to a daemon that runs with --http unix:SOCKET: predict.sh SOCKET MODEL FILE
set -eu

printf '{"instances": [{"b64": "%s"}]}' "$(base64 < "$3" | tr -d '\n')" |
    curl --silent --show-error --fail-with-body --unix-socket "$1" --data-binary @- \
        "http://localhost/v1/models/$2:predict"
