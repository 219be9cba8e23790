# Three nodes for clients on this host, at 127.0.0.1:6379, 6380 and 6381:
#
#   export LIMITKV_PASSWORD=$(openssl rand -hex 16) LIMITKV_CLUSTER_SECRET=$(openssl rand -hex 32)
#   docker compose -f deploy/compose.yaml up --build --wait
#
# For Sentinel or cluster clients in containers on this network, delete the three
# LIMITKV_ADVERTISE_ADDR lines. The nodes then advertise n1:6379, n2:6379 and n3:6379.
name: limitkv

x-node: &node
  build: ..
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  # --max-memory is 75% of this, and so the same on every node.
  mem_limit: 1g

x-environment: &environment
  LIMITKV_PEERS: n1=n1:7001,n2=n2:7001,n3=n3:7001
  LIMITKV_RAFT_ADDR: ":7001"
  LIMITKV_HTTP_ADDR: ":9121"
  LIMITKV_PASSWORD: ${LIMITKV_PASSWORD:?set a password for clients}
  LIMITKV_CLUSTER_SECRET: ${LIMITKV_CLUSTER_SECRET:?set a secret of at least 16 bytes for the nodes}

services:
  n1:
    <<: *node
    environment:
      <<: *environment
      LIMITKV_NODE_ID: n1
      LIMITKV_ADVERTISE_ADDR: 127.0.0.1:6379
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["n1:/data"]
  n2:
    <<: *node
    environment:
      <<: *environment
      LIMITKV_NODE_ID: n2
      LIMITKV_ADVERTISE_ADDR: 127.0.0.1:6380
    ports: ["127.0.0.1:6380:6379"]
    volumes: ["n2:/data"]
  n3:
    <<: *node
    environment:
      <<: *environment
      LIMITKV_NODE_ID: n3
      LIMITKV_ADVERTISE_ADDR: 127.0.0.1:6381
    ports: ["127.0.0.1:6381:6379"]
    volumes: ["n3:/data"]

volumes:
  n1:
  n2:
  n3:
