#!/usr/bin/env bash
# Packs the package, which builds it, and checks the tarball. Given the folder, each tool would pack anew.
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
npm pack --pack-destination "$scratch" --loglevel=warn
npx publint run --strict "$scratch"/*.tgz
npx attw "$scratch"/*.tgz
