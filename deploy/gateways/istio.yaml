# Istio's ingress gateway, limited by the rules in ratelimit.yaml. See docs/gateways.md.
#
# It expects ../kubernetes.yaml in the namespace "default", with those rules in a ConfigMap that is
# mounted at /rules, and with LIMITKV_ENVOY_ADDR=:8081 and LIMITKV_ENVOY_CONFIG=/rules.
# Replace CHANGE-ME with limitkv's password.
#
# remote_address must be the caller's, or all callers share the limit of a node or a load balancer.
# Behind a network load balancer, preserve the source address:
#   kubectl -n istio-system patch service istio-ingressgateway -p '{"spec":{"externalTrafficPolicy":"Local"}}'
# Behind an HTTP load balancer, annotate the gateway's pods with the number of proxies in front of them:
#   proxy.istio.io/config: '{"gatewayTopology":{"numTrustedProxies":1}}'
apiVersion: v1
kind: Service
metadata:
  name: limitkv-envoy
  namespace: default
spec:
  selector:
    app.kubernetes.io/name: limitkv
  ports:
    # Istio goes by this name in choosing HTTP/2.
    - {name: grpc, port: 8081}
---
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: limitkv
  namespace: istio-system
spec:
  workloadSelector:
    labels:
      istio: ingressgateway
  configPatches:
    - applyTo: HTTP_FILTER
      match:
        context: GATEWAY
        listener:
          filterChain:
            filter:
              name: envoy.filters.network.http_connection_manager
              subFilter:
                name: envoy.filters.http.router
      patch:
        operation: INSERT_BEFORE
        value:
          name: envoy.filters.http.ratelimit
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
            domain: edge
            # Longer than --request-timeout, so that a request waits out a failover. The default is 20 ms.
            timeout: 2.5s
            # Without a decision the caller gets 500. With false it is served, unlimited.
            failure_mode_deny: true
            enable_x_ratelimit_headers: DRAFT_VERSION_03
            rate_limit_service:
              transport_api_version: V3
              grpc_service:
                envoy_grpc:
                  cluster_name: outbound|8081||limitkv-envoy.default.svc.cluster.local
                  authority: limitkv-envoy.default.svc.cluster.local
                initial_metadata:
                  - {key: x-limitkv-password, value: CHANGE-ME}
                # A call that did not reach a node, as during a restart, is sent to another.
                retry_policy:
                  retry_on: connect-failure,refused-stream
                  num_retries: 2
                  retry_back_off: {base_interval: 0.01s}
                  host_selection_retry_max_attempts: 3
                  retry_host_predicate:
                    - name: envoy.retry_host_predicates.previous_hosts
                      typed_config:
                        "@type": type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate
    - applyTo: VIRTUAL_HOST
      match:
        context: GATEWAY
      patch:
        operation: MERGE
        value:
          rate_limits:
            - actions:
                - remote_address: {}
            - actions:
                - request_headers: {header_name: x-api-key, descriptor_key: api_key}
