#!/usr/bin/env bash
# Unpacks Debian's arm64 Python 3.11 into the folder $1, where the script `python` runs it in qemu.
# apt keeps its state in that folder, so this needs no root and changes nothing on the system.
set -euo pipefail

root=$(realpath --canonicalize-missing "$1")
mkdir -p "$root"/apt/{lists,archives}/partial
touch "$root/apt/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
  -o APT::Sandbox::User="$(id -un)" -o Dir::State="$root/apt" -o Dir::Cache="$root/apt"
  -o Dir::State::status="$root/apt/status")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends python3.11 libpython3.11-dev libstdc++6
for package in "$root"/apt/archives/*.deb; do
  dpkg-deb --extract "$package" "$root"
done
rm -r "$root/apt"

cat >"$root/python" <<'END'
#!/bin/sh
root=$(dirname "$(realpath "$0")")
exec qemu-aarch64 -L "$root" "$root/usr/bin/python3.11" "$@"
END
chmod +x "$root/python"
