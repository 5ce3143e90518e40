#!/usr/bin/env bash
# Usage: nest-version.sh 10|11
# Runs the tests that face Nest on an older major version, in a scratch copy of the checkout.
set -euo pipefail
cd "$(dirname "$0")/.."

# Exact versions, and the lock file for all the rest, so that only a change here can fail this.
case "${1:-}" in
  10)
    packages=(
      @nestjs/{common,core,testing,microservices,websockets}@10.4.22
      @nestjs/platform-{express,fastify,socket.io,ws}@10.4.22
      @nestjs/{graphql,apollo,mercurius}@12.2.2
      @nestjs/{cache-manager@3.0.1,config@4.0.2,passport@10.0.3,swagger@8.1.1}
      @apollo/server@4.12.2 @as-integrations/fastify@2.1.1 @fastify/static@7.0.4
      express@4.22.1 fastify@4.28.1 graphql-ws@5.16.0 mercurius@14.1.0
    )
    ;;
  11)
    packages=(
      @nestjs/{common,core,testing,platform-express}@11.2.16
      @nestjs/{microservices,websockets,platform-socket.io}@11.2.12
      @nestjs/platform-{fastify@11.2.8,ws@11.2.6}
      @nestjs/{graphql,apollo,mercurius}@13.4.5
      @nestjs/{passport@11.0.5,swagger@11.4.8}
    )
    ;;
  *)
    echo "Usage: $0 10|11" >&2
    exit 2
    ;;
esac

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
tar --create --exclude=./.git --exclude=./node_modules . | tar --extract --directory "$scratch"
cd "$scratch"

# npm would hold each new version against the peers of the ones that it replaces, hence --force.
npm install --save-dev --save-exact --force --ignore-scripts --prefer-offline --loglevel=error \
  "${packages[@]}"
node --print "'Nest ' + JSON.parse(fs.readFileSync('node_modules/@nestjs/core/package.json')).version"

npm run build
npm test -- test/{e2e,contract,limiter,money,operations,transports}/ test/policy/cost-provider.test.ts
npx vitest run test/stores/contract.test.ts test/integrations/rabbitmq.test.ts \
  --testNamePattern "^on (Redis through ioredis|PostgreSQL through pg|RabbitMQ) "
