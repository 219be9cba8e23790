#!/usr/bin/env bash
# Builds limitkv and runs three nodes on loopback until Ctrl-C, or three for each of a number of
# shards. Data and logs stay in ./limitkv-cluster for the next run, which may ask for more shards.
# LIMITKV_* variables, such as a password, reach all nodes.
#
#   deploy/local-cluster.sh 2
#   CLIENT_PORTS="7379 7380 7381" PEER_PORTS="8001 8002 8003" deploy/local-cluster.sh
set -euo pipefail

refuse() {
	echo "$1" >&2
	exit 2
}

shards=${1:-1}
if (($# > 1)) || [[ ! $shards =~ ^[1-9]$ ]]; then
	refuse "usage: $0 [number of shards, 1 to 9]"
fi
nodes=$((3 * shards))
read -ra client_ports <<<"${CLIENT_PORTS:-$(seq -s ' ' 6379 $((6378 + nodes)))}"
read -ra peer_ports <<<"${PEER_PORTS:-$(seq -s ' ' 7001 $((7000 + nodes)))}"
if ((${#client_ports[@]} != nodes || ${#peer_ports[@]} != nodes)); then
	refuse "CLIENT_PORTS and PEER_PORTS take $nodes ports each, separated by spaces"
fi
home=$PWD/limitkv-cluster
if [[ -d $home/n$((nodes + 1)) ]]; then
	refuse "$home has more shards than $shards, whose keys would be missing. Ask for all of them, or delete it."
fi

mkdir -p "$home"
go build -C "$(dirname "$0")/.." -o "$home/limitkv" ./cmd/limitkv

stop_nodes() {
	for pid in $(jobs -pr); do
		kill "$pid" 2>/dev/null || true
	done
	wait
}
trap stop_nodes EXIT
trap 'exit 0' INT TERM HUP

# Job control gives each node a process group of its own. Otherwise Ctrl-C would reach it
# as well as stop_nodes, and a second signal cuts a clean stop short.
set -m
pids=()
for ((i = 0; i < nodes; i++)); do
	id=n$((i + 1)) first=$((i / 3 * 3)) peers=
	for peer in $first $((first + 1)) $((first + 2)); do
		peers+=,n$((peer + 1))=127.0.0.1:${peer_ports[peer]}
	done
	"$home/limitkv" --node-id "$id" --peers "${peers#,}" --addr "127.0.0.1:${client_ports[i]}" \
		--data-dir "$home/$id" >>"$home/$id.log" 2>&1 </dev/null &
	pids+=($!)
done
set +m

require_running() {
	for node in "${!pids[@]}"; do
		if ! kill -0 "${pids[node]}" 2>/dev/null; then
			echo "n$((node + 1)) did not start: $(tail -n 1 "$home/n$((node + 1)).log")" >&2
			echo "CLIENT_PORTS and PEER_PORTS choose other ports. To change PEER_PORTS, delete $home first." >&2
			exit 1
		fi
	done
}

for i in "${!pids[@]}"; do
	until sleep 0.1 && "$home/limitkv" healthcheck --addr "127.0.0.1:${client_ports[i]}" >/dev/null 2>&1; do
		require_running
	done
done
require_running

# ask sends a command on descriptor 3, and leaves the first line of its answer in reply.
ask() {
	local LC_ALL=C word
	printf '*%d\r\n' $# >&3
	for word; do
		printf '$%d\r\n%s\r\n' ${#word} "$word" >&3
	done
	read -r reply <&3 || reply="no reply"
}

# Adding a shard again does no harm.
password=${LIMITKV_ADMIN_PASSWORD:-${LIMITKV_PASSWORD:-}}
for ((shard = 2; shard <= shards; shard++)); do
	add=(RL.SHARD ADD "s$shard" "127.0.0.1:${peer_ports[3 * shard - 3]}")
	exec 3<>"/dev/tcp/127.0.0.1/${client_ports[0]}"
	if [[ $password ]]; then
		ask AUTH "$password"
	fi
	ask "${add[@]}"
	exec 3>&-
	if [[ $reply != +OK* ]]; then
		echo "s$shard runs, but was not added: $reply" >&2
		echo "Add it with: redis-cli -p ${client_ports[0]} ${add[*]}" >&2
	fi
done

for i in "${!pids[@]}"; do
	echo "n$((i + 1))  127.0.0.1:${client_ports[i]}  pid ${pids[i]}"
done
echo "Ready. Logs are in $home. Ctrl-C stops the cluster. Try:"
echo "  redis-cli -p ${client_ports[0]} RL.CHECK user:1 token 100 60"
if ((shards > 1)); then
	echo "  redis-cli -p ${client_ports[0]} RL.SHARD STATUS"
fi
wait
