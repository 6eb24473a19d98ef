#!/usr/bin/env bash
# Real PostgreSQL, PgBouncer and Redis on loopback, for the tests marked `real` and the workers benchmark.
#
#   .ci/services.sh install           from Debian, or else conda-forge, unless they are present
#   .ci/services.sh start [NAME...]   NAME is postgres, pgbouncer or redis, by default all
#   .ci/services.sh stop [NAME...]
#   .ci/services.sh crash             stops PostgreSQL with no shutdown, so that it must recover
#   .ci/services.sh env               prints the variables that tell tests where they are
#
# Each can be run twice. SERVICES_DIR and each NAME_PORT, as in REDIS_PORT, make a separate set.
set -euo pipefail

dir=${SERVICES_DIR:-${TMPDIR:-/tmp}/checkrein-services-$(id -u)}
postgres_port=${POSTGRES_PORT:-55432}
pgbouncer_port=${PGBOUNCER_PORT:-56432}
redis_port=${REDIS_PORT:-56379}
password=only-for-tests
conda=${TMPDIR:-/tmp}/checkrein-servers-$(id -u)
PATH=$(printf '%s:' /usr/lib/postgresql/*/bin)$PATH:/usr/sbin:$conda/bin

present() { type initdb pgbouncer redis-server >/dev/null 2>&1; }

install() {
    present && return
    if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -qq -y postgresql pgbouncer redis-server >/dev/null
    elif command -v micromamba >/dev/null; then
        micromamba create -q -y -p "$conda" -c conda-forge postgresql pgbouncer redis-server
    else
        echo "Install initdb, pgbouncer and redis-server, and put them on the PATH." >&2
        exit 1
    fi
}

# PostgreSQL and PgBouncer refuse to run as root.
as_owner() {
    local program
    program=$(command -v "$1")
    shift
    if [ "$(id -u)" = 0 ]; then
        (cd / && setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups "$program" "$@")
    else
        "$program" "$@"
    fi
}

pg() { as_owner pg_ctl --silent -D "$dir/postgres/data" "$@"; }
postgres_runs() { pg status >/dev/null 2>&1; }

start_postgres() {
    postgres_runs && return
    if [ ! -f "$dir/postgres/data/PG_VERSION" ]; then
        mkdir -p "$dir/postgres"
        echo "$password" >"$dir/postgres/password"
        if [ "$(id -u)" = 0 ]; then chmod go+x "$dir" && chown -R nobody "$dir/postgres"; fi
        as_owner initdb -D "$dir/postgres/data" -U checkrein --pwfile "$dir/postgres/password" \
            --auth scram-sha-256 --encoding UTF8 --locale C --no-sync >/dev/null
    fi
    pg start --wait -l "$dir/postgres/log" -o "-h 127.0.0.1 -p $postgres_port -k ''" ||
        { tail "$dir/postgres/log" >&2 && exit 1; }
}

stop_postgres() { if postgres_runs; then pg stop --wait -m "${1:-fast}"; fi; }

pgbouncer_runs() {
    [ -f "$dir/pgbouncer/pid" ] && pg_isready -q -h 127.0.0.1 -p "$pgbouncer_port" -U checkrein
}

# In transaction mode, and each transaction gets another session than the last.
start_pgbouncer() {
    pgbouncer_runs && return
    mkdir -p "$dir/pgbouncer"
    echo "\"checkrein\" \"$password\"" >"$dir/pgbouncer/users"
    cat >"$dir/pgbouncer/ini" <<EOF
[databases]
* = host=127.0.0.1 port=$postgres_port
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = $pgbouncer_port
unix_socket_dir =
auth_type = scram-sha-256
auth_file = $dir/pgbouncer/users
pool_mode = transaction
server_round_robin = 1
default_pool_size = 16
pidfile = $dir/pgbouncer/pid
logfile = $dir/pgbouncer/log
EOF
    if [ "$(id -u)" = 0 ]; then chmod go+x "$dir" && chown -R nobody "$dir/pgbouncer"; fi
    as_owner pgbouncer --quiet --daemon "$dir/pgbouncer/ini"
    for _ in $(seq 100); do pgbouncer_runs && return || sleep 0.1; done
    tail "$dir/pgbouncer/log" >&2 && exit 1
}

stop_pgbouncer() {
    pgbouncer_runs || return 0
    kill "$(cat "$dir/pgbouncer/pid")"
    while pgbouncer_runs; do sleep 0.1; done
}

# The id counts only while it is still the Redis on our port.
redis_runs() {
    [ -f "$dir/redis.pid" ] && redis-cli -h 127.0.0.1 -p "$redis_port" info server 2>/dev/null |
        tr -d '\r' | grep -x "process_id:$(cat "$dir/redis.pid" 2>/dev/null)" >/dev/null
}

start_redis() {
    redis_runs && return
    mkdir -p "$dir"
    redis-server --bind 127.0.0.1 --port "$redis_port" --dir "$dir" --save '' --daemonize yes \
        --pidfile "$dir/redis.pid" --logfile "$dir/redis.log"
    for _ in $(seq 100); do redis_runs && return || sleep 0.1; done
    tail "$dir/redis.log" >&2 && exit 1
}

stop_redis() {
    redis_runs || return 0
    kill "$(cat "$dir/redis.pid")"
    while redis_runs; do sleep 0.1; done
}

case "${1:-}" in
install) install ;;
start | stop)
    verb=$1
    shift
    for name in ${*:-postgres pgbouncer redis}; do "${verb}_$name"; done
    ;;
crash) stop_postgres immediate ;;
env)
    echo "export CHECKREIN_TEST_POSTGRES=postgresql://checkrein:$password@127.0.0.1:$postgres_port/postgres"
    echo "export CHECKREIN_TEST_PGBOUNCER=postgresql://checkrein:$password@127.0.0.1:$pgbouncer_port/postgres"
    echo "export CHECKREIN_TEST_REDIS=redis://127.0.0.1:$redis_port"
    ;;
*) sed -n '2,10s/^# \?//p' "$0" >&2 && exit 2 ;;
esac
