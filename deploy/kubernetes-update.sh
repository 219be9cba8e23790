#!/usr/bin/env bash
# Replaces the outdated pods of a StatefulSet from deploy/kubernetes.yaml without losing the quorum.
#
#   deploy/kubernetes-update.sh STATEFULSET [kubectl options, such as --namespace prod]
#
# It uses the Eviction API, so the disruption budget rejects the eviction of a ready pod while
# another pod is not ready. It exits with 0 once every pod is updated and ready, and with 1 after
# TIMEOUT_SECONDS (default 1800). It is idempotent. To roll back, apply the previous manifest and
# run it again. It needs permission to read the StatefulSet, its pods and its budget, and to create
# pods/eviction.
set -euo pipefail

exit_with_error() {
	echo "$1" >&2
	exit 1
}

[[ ${1:-} == [a-z0-9]* ]] || exit_with_error "usage: $0 STATEFULSET [kubectl options]"
name=$1
shift
kubectl=(kubectl "$@")
timeout_seconds=${TIMEOUT_SECONDS:-1800}

max_unavailable=$("${kubectl[@]}" get poddisruptionbudget "$name" -o 'jsonpath={.spec.maxUnavailable}')
[[ $max_unavailable == 1 ]] || exit_with_error "poddisruptionbudget/$name: maxUnavailable is \"$max_unavailable\", expected 1"

set_fields='{.metadata.namespace},{.metadata.generation},{.status.observedGeneration},{.status.updateRevision},{.spec.replicas}'
pod_fields='{.metadata.name},{.metadata.uid},{.metadata.labels.controller-revision-hash},'
pod_fields+='{.status.conditions[?(@.type=="Ready")].status},{.metadata.deletionTimestamp}'

# evict_pod requests the eviction of pod $1. The precondition on its UID, $2, protects its replacement.
evict_pod() {
	printf '{"apiVersion":"policy/v1","kind":"Eviction","metadata":{"name":"%s"},"deleteOptions":{"preconditions":{"uid":"%s"}}}' "$1" "$2" |
		"${kubectl[@]}" create --raw "/api/v1/namespaces/$namespace/pods/$1/eviction" -f -
}

previous_status=
while true; do
	set_status=$("${kubectl[@]}" get statefulset "$name" -o "jsonpath=$set_fields")
	IFS=, read -r namespace generation observed_generation update_revision replica_count <<<"$set_status"
	# Until the controller has observed this generation, update_revision is that of the previous manifest.
	if [[ $observed_generation != "$generation" ]]; then
		status="waiting for the controller to observe generation $generation"
	else
		pods=$("${kubectl[@]}" get pods --selector "app.kubernetes.io/name=$name" -o "jsonpath={range .items[*]}$pod_fields{\"\\n\"}{end}")
		updated_count=0
		eviction_error=
		while IFS=, read -r pod uid revision ready deletion_time; do
			if [[ -z $pod || -n $deletion_time ]]; then
				continue
			elif [[ $revision == "$update_revision" ]]; then
				[[ $ready != True ]] || updated_count=$((updated_count + 1))
			elif output=$(evict_pod "$pod" "$uid" 2>&1); then
				echo "evicted $pod"
			else
				eviction_error="; $pod: $output"
			fi
		done <<<"$pods"
		status="$updated_count of $replica_count pods are updated and ready$eviction_error"
		if ((updated_count == replica_count)); then
			echo "$status"
			exit
		fi
	fi
	((SECONDS < timeout_seconds)) || exit_with_error "timed out after ${timeout_seconds}s: $status"
	[[ $status == "$previous_status" ]] || echo "$status"
	previous_status=$status
	sleep 2
done
