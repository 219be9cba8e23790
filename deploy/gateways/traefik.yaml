# Traefik in front of a backend, limited by the policies in ../policies.txt. See docs/gateways.md.
# Run it in this directory, with LIMITKV_PASSWORD set: traefik --configFile traefik.yaml
global:
  checkNewVersion: false
  sendAnonymousUsage: false
entryPoints:
  web:
    address: ":8080"
    # Behind a load balancer, uncomment this line and set its network, here and in limitkv's --trusted-proxies.
    # forwardedHeaders: {trustedIPs: [10.0.0.0/8]}
  # ForwardAuth takes one address, so it calls this entry point, which balances over limitkv's nodes.
  limitkv:
    address: 127.0.0.1:8090
    forwardedHeaders:
      trustedIPs: [127.0.0.1]
      notAppendXForwardedFor: true
providers:
  file:
    filename: traefik-routes.yaml
