# The routes of traefik.yaml. Without a decision the caller gets 502, 503 or 504.
http:
  routers:
    # A browser's preflight has both CORS headers and no API key. Any other OPTIONS is an ordinary request.
    # A preflight skips the header check, and has its own counter for each address.
    preflight:
      entryPoints: [web]
      rule: Method(`OPTIONS`) && HeaderRegexp(`Origin`, `.`) && HeaderRegexp(`Access-Control-Request-Method`, `.`) && !HeaderRegexp(`X-Api-Key`, `.`)
      priority: 1000
      middlewares: [add-password, limit-preflight, drop-password]
      service: backend
    api:
      entryPoints: [web]
      rule: PathPrefix(`/api/`)
      middlewares: [add-password, limit-address, limit-key, drop-password]
      service: backend
    site:
      entryPoints: [web]
      rule: PathPrefix(`/`)
      middlewares: [add-password, limit-address, drop-password]
      service: backend
    limitkv:
      entryPoints: [limitkv]
      rule: PathPrefix(`/check/`)
      middlewares: [retry-check]
      service: limitkv

  middlewares:
    # ForwardAuth can only send the request's own headers, so the password is temporarily one of them.
    add-password:
      headers:
        customRequestHeaders:
          X-Limitkv-Password: {{ env "LIMITKV_PASSWORD" | quote }}
    drop-password:
      headers:
        customRequestHeaders:
          X-Limitkv-Password: ""
    # trustForwardHeader is safe: the entry point removes X-Forwarded-For unless its sender is in trustedIPs.
    limit-address:
      forwardAuth:
        address: http://127.0.0.1:8090/check/api/ip
        trustForwardHeader: true
        authRequestHeaders: [X-Limitkv-Password, Origin]
        maxResponseBodySize: 4096
    limit-preflight:
      forwardAuth:
        address: http://127.0.0.1:8090/check/api:ip:preflight/ip
        trustForwardHeader: true
        authRequestHeaders: [X-Limitkv-Password, Origin]
        maxResponseBodySize: 4096
    limit-key:
      forwardAuth:
        address: http://127.0.0.1:8090/check/api/header/X-Api-Key
        trustForwardHeader: true
        authRequestHeaders: [X-Limitkv-Password, Origin, X-Api-Key]
        maxResponseBodySize: 4096
    # Concurrent checks share the round robin, so a retry can select the same node again.
    retry-check:
      retry:
        attempts: 20
        timeout: 4s
        status: ["502-504"]

  services:
    backend:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:9000
    limitkv:
      loadBalancer:
        serversTransport: limitkv
        # The --check-addr of each node.
        servers:
          - url: http://127.0.0.1:8082
          - url: http://127.0.0.1:8083
          - url: http://127.0.0.1:8084

  serversTransports:
    limitkv:
      # Longer than --request-timeout, so that a request waits out a failover.
      forwardingTimeouts: {dialTimeout: 1s, responseHeaderTimeout: 3s}
