# The rules for envoy.yaml and istio.yaml: limitkv --envoy-addr 127.0.0.1:8081 --envoy-config ratelimit.yaml
domain: edge
descriptors:
  # Each address, so that a caller gains nothing by inventing API keys.
  - key: remote_address
    rate_limit:
      unit: minute
      requests_per_unit: 600
  # Each API key. envoyproxy/ratelimit has no algorithm or burst.
  - key: api_key
    rate_limit:
      unit: minute
      requests_per_unit: 60
      algorithm: token
      burst: 10
