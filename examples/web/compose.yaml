# Three web servers behind a proxy on each node that has the label public=yes. Edit site/ and deploy again: the
# servers are replaced one at a time, and a version that fails its health check is rolled back.
name: web
services:
  proxy:
    image: caddy:2-alpine
    command: [caddy, reverse-proxy, --from, ":80", --to, "site:80"]
    ports: ["8080:80"]
    deploy:
      mode: global
      placement:
        constraints: [node.labels.public == yes]
  site:
    image: nginx:1.27-alpine
    volumes: ["./site:/usr/share/nginx/html:ro"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1/"]
      interval: 5s
      retries: 3
    deploy:
      replicas: 3
      resources:
        limits: {memory: 128M}
      update_config: {parallelism: 1, order: start-first, monitor: 20s, failure_action: rollback}
