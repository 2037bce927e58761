name: layered
x-list: [2]
services:
  web:
    image: web:2
    build: {target: prod}
    command: [debug]
    entrypoint:
    hostname:
    user: !reset
    cap_add: [B, A]
    dns: [192.0.2.2]
    depends_on: {db: {condition: service_started}, cache: !reset null}
    devices: ["/dev/b:/dev/x"]
    environment: {CHANGED: 2, DROPPED: !reset null, UNSET: , ADDED: 2}
    expose: ["1", 2]
    extra_hosts: {a: 192.0.2.2}
    healthcheck: {test: b}
    labels: {b: 2}
    logging: {driver: syslog}
    networks: [default, back]
    ports: ["80:80", "8080:80"]
    secrets: [{source: two, target: /run/secrets/one}]
    security_opt: [a, b]
    ulimits: {nofile: 3}
    volumes: ["/srv:/a:ro"]
    deploy: {resources: {limits: {memory: 1g}}, placement: {constraints: [node.zone == a, node.tier == fog]}}
  db: {logging: {options: {c: d}}, ports: !override ["15432:5432"], dns: !reset []}
  gone: !reset
networks:
  back:
secrets:
  two: {file: two}
