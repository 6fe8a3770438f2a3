#!/bin/sh
# A key-value committee, from curl.
#
#     pbftnet init && pbftnet up
#     pbftnet gateway --token-file token           (in another terminal)
#     sh curl.sh                                   (in a third)
set -eu
gateway=${1:-http://127.0.0.1:7480}

call() {
    path=$1
    shift
    # On standard input, since other users can see a command's arguments.
    echo "Authorization: Bearer $(cat token)" |
        curl --silent --show-error --fail-with-body --noproxy '*' --header @- "$@" "$gateway$path"
}

call /submit --header 'Idempotency-Key: paint-1' --json '{"request": ["put", "colour", "blue"]}'
call /query --json '{"request": ["get", "colour"]}'
