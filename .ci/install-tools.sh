# Installs the servers and Node versions that REQUIRE_SERVERS asks for. Source it: it extends PATH.

debian_packages=(redis-server postgresql mariadb-server)
if [[ ${REQUIRE_SERVERS:-all} == all ]]; then
  debian_packages+=(pgbouncer rabbitmq-server chromium)
fi
for package in "${debian_packages[@]}"; do
  if [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) != installed ]]; then
    apt-get update -qq -o Acquire::Retries=3
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq -o Acquire::Retries=3 \
      --no-install-recommends "${debian_packages[@]}"
    break
  fi
done

tools="${XDG_CACHE_HOME:-$HOME/.cache}/nestjs-token-limiter"
mkdir -p "$tools/bin"

# Usage: from_conda_forge COMMAND PACKAGE PROGRAM
# Links that one program as COMMAND. The rest of the environment stays off PATH, where it would
# shadow the machine's own node and redis-server.
from_conda_forge() {
  if ! "$tools/bin/$1" --version >/dev/null 2>&1; then
    rm -rf "${tools:?}/$1"
    micromamba create --yes --quiet --prefix "$tools/$1" --channel conda-forge "$2"
    ln -sf "$tools/$1/bin/$3" "$tools/bin/$1"
  fi
  "$tools/bin/$1" --version
}

from_conda_forge valkey-server valkey-server valkey-server
from_conda_forge mongod mongodb mongod
if [[ ${REQUIRE_SERVERS:-all} == all ]]; then
  from_conda_forge redis-server-6 redis-server=6.2 redis-server
  from_conda_forge mysql-server mysql-server mysqld
  from_conda_forge node22 nodejs=22 node
  from_conda_forge node24 nodejs=24 node
fi

export PATH="$PATH:/usr/sbin:$tools/bin"
