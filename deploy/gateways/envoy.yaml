# Envoy in front of a backend, limited by the rules in ratelimit.yaml. See docs/gateways.md.
# Replace CHANGE-ME with limitkv's password.
static_resources:
  listeners:
    - name: web
      address:
        socket_address: {address: 0.0.0.0, port_value: 8080}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: web
                # Otherwise remote_address is whatever the caller puts in X-Forwarded-For.
                use_remote_address: true
                # Behind a load balancer, set the number of proxies that append to X-Forwarded-For.
                xff_num_trusted_hops: 0
                route_config:
                  virtual_hosts:
                    - name: site
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route: {cluster: backend}
                      rate_limits:
                        - actions:
                            - remote_address: {}
                        - actions:
                            - request_headers: {header_name: x-api-key, descriptor_key: api_key}
                http_filters:
                  - name: envoy.filters.http.ratelimit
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
                          envoy_grpc: {cluster_name: limitkv}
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
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: backend
      load_assignment:
        cluster_name: backend
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9000}}}
    - name: limitkv
      connect_timeout: 1s
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options: {}
      health_checks:
        - {timeout: 1s, interval: 1s, unhealthy_threshold: 2, healthy_threshold: 1, grpc_health_check: {}}
      load_assignment:
        cluster_name: limitkv
        endpoints:
          # The --envoy-addr of each node.
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8081}}}
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8085}}}
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8086}}}
