name: shop

x-busybox: &busybox
  image: busybox:local
  init: true

services:
  db:
    <<: *busybox
    command:
      - sh
      - -c
      - |
        boot=$$(cat /proc/sys/kernel/random/boot_id)
        echo $$boot $$(cat /run/secrets/password) >>/data/boots; sync; echo $$boot
        dd if=/dev/zero bs=40M count=1 2>/dev/null | sleep 99999
    volumes: ["data:/data"]
    secrets: [password]
    deploy: {resources: {limits: {memory: 512M}}}
    x-fogorch: {radar: {memory: 3}}
  worker:
    <<: *busybox
    command: [sh, -c, "trap 'exit 0' TERM; sleep 99999 & wait"]
    restart: on-failure
    networks: [back]
    deploy: {resources: {reservations: {cpus: "0.5"}}}
  web:
    <<: *busybox
    command: [httpd, -f, -h, /site]
    volumes: ["./site:/site:ro", "/home:/host-homes:ro"]
    networks: [back]
    deploy: {replicas: 1}
  valve:
    <<: *busybox
    command: [sleep, "99999"]
    secrets: [password]
    deploy: {replicas: 1}
    x-fogorch: {on_loss: fence}

networks:
  back: {internal: true}
volumes:
  data: {}
secrets:
  password: {environment: PASSWORD}
