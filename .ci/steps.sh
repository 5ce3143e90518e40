# What .ci/run and .ci/matrix have in common. Source it from the root.

export NO_COLOR=1
export npm_config_audit=false npm_config_fund=false npm_config_fetch_retries=5

step() {
  printf '\n== [%ss] %s\n' "$SECONDS" "$*"
  "$@"
}

install_packages() {
  step npm ci --ignore-scripts --loglevel=error
  step npm rebuild better-sqlite3
}

# Leaves the one build that the later steps use.
check_without_stores() {
  step npm run format:check
  step npm run typecheck
  step npm run check:package
  step npm run lint
  step npx nest build
  step npx tsc --project test/bench --noEmit
  step npx tsc --project test/tools --noEmit
  step npm test
  step npx vitest run --project built --maxWorkers=2
}
