#!/usr/bin/env bash
# Builds limitkv and runs two regions of one node each on loopback until Ctrl-C: home, and one
# that has it as its upstream. Data and logs stay in ./limitkv-regions for the next run.
# LIMITKV_* variables, such as a password, reach both.
#
#   CLIENT_PORTS="7379 7380" deploy/local-regions.sh
set -euo pipefail

read -ra ports <<<"${CLIENT_PORTS:-6379 6380}"
if ((${#ports[@]} != 2)); then
	echo "CLIENT_PORTS takes two ports, separated by a space" >&2
	exit 2
fi
dir=$PWD/limitkv-regions

mkdir -p "$dir"
go build -C "$(dirname "$0")/.." -o "$dir/limitkv" ./cmd/limitkv

# The far region stops first, so that it can give its blocks back.
pids=()
stop_regions() {
	for ((i = ${#pids[@]} - 1; i >= 0; i--)); do
		kill "${pids[i]}" 2>/dev/null && wait "${pids[i]}" || true
	done
}
trap stop_regions EXIT
trap 'exit 0' INT TERM HUP

# start_region takes a name, a port and further flags.
start_region() {
	# Job control gives the server a process group of its own. Otherwise Ctrl-C would reach it
	# as well as stop_regions, and a second signal cuts a clean stop short.
	set -m
	"$dir/limitkv" --addr "127.0.0.1:$2" --data-dir "$dir/$1" "${@:3}" >>"$dir/$1.log" 2>&1 </dev/null &
	pids+=($!)
	set +m
	local ready=
	until [[ $ready ]]; do
		sleep 0.1
		ready=$("$dir/limitkv" healthcheck --addr "127.0.0.1:$2" 2>/dev/null) || true
		if ! kill -0 $! 2>/dev/null; then
			echo "$1 did not start: $(tail -n 1 "$dir/$1.log")" >&2
			echo "CLIENT_PORTS chooses other ports." >&2
			exit 1
		fi
	done
	echo "$1  127.0.0.1:$2  pid $!"
}

start_region home "${ports[0]}"
LIMITKV_UPSTREAM_PASSWORD=${LIMITKV_PASSWORD:-} LIMITKV_UPSTREAM_PASSWORD_FILE=${LIMITKV_PASSWORD_FILE:-} \
	start_region far "${ports[1]}" --upstream "127.0.0.1:${ports[0]}"

echo "Ready. Logs are in $dir. Ctrl-C stops both. These two share one quota:"
for port in "${ports[@]}"; do
	echo "  redis-cli -p $port RL.CHECK user:1 fixed 100 1h GLOBAL"
done
wait
