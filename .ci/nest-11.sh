#!/usr/bin/env bash
# Runs the tests that face Nest on Nest 11, in a scratch copy of the checkout.
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
tar --create --exclude=./.git --exclude=./node_modules . | tar --extract --directory "$scratch"
cd "$scratch"

# Exact versions, and the lock file for all the rest, so that only a change here can fail this.
# npm would hold each new version against the peers of the ones that it replaces, hence --force.
npm install --save-dev --save-exact --force --ignore-scripts --prefer-offline --loglevel=error \
  @nestjs/{common,core,testing,platform-express}@11.2.16 \
  @nestjs/{microservices,websockets,platform-socket.io}@11.2.12 \
  @nestjs/platform-fastify@11.2.8 \
  @nestjs/platform-ws@11.2.6 \
  @nestjs/{graphql,apollo,mercurius}@13.4.5 \
  @nestjs/passport@11.0.5 \
  @nestjs/swagger@11.4.8
npm ls --depth=0 @nestjs/common @nestjs/core

npm test -- test/e2e test/transports test/operations
