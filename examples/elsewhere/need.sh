#!/bin/sh
# need.sh PROGRAM PACKAGE: use the program if it is on PATH, or else install Debian's package of it.
set -eu
command -v "$1" >/dev/null && exit 0
if command -v apt-get >/dev/null; then
    sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    echo "Installing $2 with apt-get, because $1 is not on PATH."
    $sudo apt-get update -qq &&
        $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$2" >/dev/null &&
        command -v "$1" >/dev/null && exit 0
fi
echo "This example needs $1, which is not on PATH. Install $2 with your package manager, and run make again." >&2
exit 1
