x-list: [1]
services:
  web:
    image: web:1
    build: ./web
    command: serve --port 80
    entrypoint: [init]
    hostname: web
    user: root
    cap_add: [A]
    dns: 192.0.2.1
    depends_on: {db: {condition: service_healthy, restart: true}, cache: {condition: service_started}}
    devices: ["/dev/a:/dev/x"]
    environment: {KEPT: 1, CHANGED: 1, DROPPED: 1, UNSET: 1}
    expose: [1]
    extra_hosts: ["a:192.0.2.1"]
    healthcheck: {test: [CMD, a], retries: 2}
    labels: [a=1]
    logging: {driver: json-file, options: {max-size: 1m}}
    networks: {default: {aliases: [www]}}
    ports: ["80:80", "443:443"]
    secrets: [one]
    security_opt: [a]
    ulimits: {nofile: {soft: 1, hard: 2}}
    volumes: ["./a:/a", "./b:/b"]
    deploy: {resources: {limits: {cpus: 1}}, placement: {constraints: [node.zone == a]}}
  db: {image: db, logging: {driver: local, options: {a: b}}, ports: ["5432:5432"], dns: [192.0.2.1]}
  cache: {image: cache}
  gone: {image: gone}
secrets:
  one: {file: one}
---
services:
  cache: {user: second-document}
