# Every key of the specification, in each of its forms.
version: "3.9"
name: Every-${SITE:-Key}
x-logs: &logs
  driver: json-file
  options: {max-size: 10m, max-file: 3, tag: "${TAG:-{{.Name}}}"}
x-empty:
x-notes: [1.0, $$5, {owner: $USER}]
services:
  short:
    image: registry.example/short:${VERSION-1.2}
    build: ./short
    command: sh -c "echo \"$$HOME\" `date` $$(id -u)" 'a b'\ c
    entrypoint: wait-for db && serve
    annotations: [a, b=1]
    cap_add: [NET_ADMIN, NET_ADMIN]
    configs: [inline]
    secrets: [key]
    depends_on: [plain]
    devices: [/dev/ttyUSB0, "/dev/a:/dev/b", "/dev/c:/dev/d:r", nvidia.com/gpu=all]
    dns: 192.0.2.53
    dns_search: example
    env_file: service.env
    environment: [A=1, USER, UNSET, "B=a=b", EMPTY=]
    expose: [80, 90-91/udp]
    extra_hosts: ["cam:192.0.2.7", "v6=[fd00::1]", "host:host-gateway"]
    gpus: all
    healthcheck: {test: curl -f localhost || exit 1}
    label_file: service.labels
    labels: [team=edge, bare]
    links: [plain, "old:legacy"]
    networks: [front, default]
    ports: [80, "8080:80", "127.0.0.1::81", "5000-5001:6000-6001/UDP", "9000-9005:82", "[::1]:83:83"]
    sysctls: [net.core.somaxconn=1024]
    tmpfs: /run:size=1m
    ulimits: {nproc: 100, memlock: -1, core: 0}
    volumes:
      - /anonymous
      - data:/data/:nocopy
      - ./conf:/conf:ro,z
      - ../:/above:cached
      - ~/home:/home
      - /srv/:/srv:rshared
      - C:\data:/windows
  long:
    image: long
    build:
      context: https://git.example/long.git
      dockerfile: Dockerfile.arm
      args: {USER: , UNSET: , N: 1}
      additional_contexts: {lib: ../lib, base: "docker-image://alpine"}
      cache_from: [a]
      extra_hosts: {mirror: 192.0.2.9}
      labels: {a: b}
      no_cache: true
      platforms: [linux/arm64]
      provenance: false
      secrets: [token]
      shm_size: 1g
      ssh: [default]
      tags: [long:2]
      target: prod
      ulimits: {nofile: 10}
    attach: false
    blkio_config:
      weight: 300
      weight_device: [{path: /dev/sda, weight: 400}]
      device_read_bps: [{path: /dev/sda, rate: 12mb}]
      device_write_iops: [{path: /dev/sda, rate: 30}]
    cap_drop: [ALL]
    cgroup: private
    cgroup_parent: edge.slice
    command: []
    configs: [{source: file, target: /etc/app.conf, uid: "7", gid: "7", mode: 0440}, {source: variable}]
    secrets: [{source: key, target: tls.key, mode: "400"}, {source: outside}]
    credential_spec: {file: spec.json}
    depends_on:
      plain: {condition: service_healthy, restart: true}
      debug: {condition: service_started, required: false}
      job: {condition: service_completed_successfully}
    deploy:
      mode: replicated
      replicas: ${REPLICAS:-2}
      endpoint_mode: dnsrr
      labels: [a=b]
      placement:
        constraints: [node.labels.gpu == yes]
        preferences: [spread: node.zone]
        max_replicas_per_node: 1
      resources:
        limits: {cpus: "0.5", memory: 1.5G, pids: 50}
        reservations:
          cpus: 0.1
          memory: 64m
          devices:
            - {capabilities: [gpu], driver: nvidia}
            - {capabilities: [gpu, utility], count: all, options: {a: b}}
            - {capabilities: [tpu], device_ids: ["0", "1"]}
          generic_resources: [discrete_resource_spec: {kind: gpu, value: 2}]
      restart_policy: {condition: on-failure, delay: 0s, max_attempts: 3, window: 2m}
      update_config: {parallelism: 0, delay: 90s, monitor: 500ms, max_failure_ratio: 0.25, order: start-first}
      rollback_config: {failure_action: pause}
    develop: {watch: [{path: ./src, action: sync, target: /src, ignore: node_modules}]}
    device_cgroup_rules: ["c 189:* rmw"]
    devices: [{source: /dev/a, target: /dev/b, permissions: rw}]
    dns_opt: [use-vc]
    domainname: example
    env_file: [{path: raw.env, format: raw}, {path: absent.env, required: false}]
    environment: {FLAG: true, WORD: yes, N: 010, F: 1.10, BIG: 1e7, DAY: 2024-01-31, USER: , UNSET: }
    external_links: ["other:db"]
    extra_hosts: {cam: [192.0.2.8, 192.0.2.7]}
    gpus: [{driver: nvidia, count: 1}]
    group_add: [44, video]
    healthcheck: {test: [CMD, "true"], interval: 1h, timeout: 1.5s, retries: 0, start_period: 1d, start_interval: 1s}
    hostname: long
    init: false
    isolation: default
    labels: {price: $$5, "a$b": 1, none: }
    logging: *logs
    mac_address: 02:42:ac:11:00:02
    networks:
      front: {aliases: [www], ipv4_address: 10.9.0.5, priority: 10, driver_opts: {a: 1}, interface_name: eth7}
      back: {ipv6_address: "fd00::5", link_local_ips: [169.254.0.5], mac_address: "02:42:ac:11:00:03", gw_priority: 1}
      outside:
    oom_kill_disable: true
    oom_score_adj: -500
    platform: linux/arm64
    ports: [{target: 53, published: 5353, protocol: udp, mode: host, host_ip: 0.0.0.0, name: dns, app_protocol: dns}]
    post_start: [{command: ./warm up, user: root, environment: [A=1]}]
    pre_stop: [{command: [./drain]}]
    privileged: false
    pull_policy: if_not_present
    read_only: "true"
    restart: unless-stopped
    runtime: nvidia
    security_opt: [no-new-privileges:true]
    shm_size: 64mb
    stdin_open: true
    stop_grace_period: 1m30s
    stop_signal: SIGINT
    storage_opt: {size: 1G}
    sysctls: {net.ipv4.ip_forward: 1}
    tty: true
    ulimits: {nofile: {soft: 1024, hard: 4096}}
    user: "1000:1000"
    userns_mode: host
    uts: host
    volumes:
      - {type: volume, source: nfs, target: /nfs, read_only: true, volume: {nocopy: true, subpath: a}}
      - {type: volume, source: kept, target: /kept, read_only: false}
      - {type: volume, source: here, target: /here}
      - {type: bind, source: conf, target: /conf, bind: {create_host_path: false, propagation: rslave}}
      - {type: bind, source: /srv, target: /srv, consistency: cached, bind: {create_host_path: true}}
      - {type: tmpfs, target: /tmp, tmpfs: {size: 10m, mode: 01777}}
      - {type: image, source: alpine, target: /image, image: {subpath: bin}}
    working_dir: /app
    x-fogorch: {radar: {cpu: 3}}
  old:
    image: old
    cpus: 1.5
    cpu_count: 2
    cpu_percent: 50
    cpu_period: 100000
    cpu_quota: "50000"
    cpu_rt_period: 1000
    cpu_rt_runtime: 400
    cpu_shares: 512
    cpuset: 0-1
    mem_limit: 1g
    mem_reservation: 1000000
    mem_swappiness: 10
    memswap_limit: -1
    pids_limit: 100
    scale: 2
    network_mode: host
    pid: host
  sidecar:
    image: sidecar
    network_mode: service:plain
    ipc: service:old
    volumes_from: ["job:ro", "container:other"]
  plain: {image: plain, container_name: the-plain, logging: {driver: none}, healthcheck: {disable: true}}
  job: {build: {dockerfile_inline: FROM alpine}, deploy: {mode: replicated-job}, network_mode: "${MODE:-}"}
  debug: {image: debug, profiles: [debug], env_file: absent.env, volumes: [unused:/a]}
networks:
  front:
    driver: bridge
    driver_opts: {com.docker.network.driver.mtu: 1400}
    ipam: {driver: default, config: [{subnet: 10.9.0.0/24, gateway: 10.9.0.1, aux_addresses: {a: 10.9.0.2}}]}
    labels: [a=b]
  back: {driver: overlay, attachable: true, internal: true, enable_ipv6: true, enable_ipv4: false, name: inner}
  outside: {external: {name: lan}}
  unused:
volumes:
  data:
  nfs: {driver_opts: {type: nfs, o: addr=192.0.2.1, device: ":/export"}, labels: {a: b}}
  here: {driver: local, driver_opts: {type: none, o: bind, device: ./here}}
  kept: {external: true}
  unused: {name: spare}
secrets:
  key: {file: ./key.pem}
  token: {environment: USER}
  outside: {external: true, name: elsewhere}
configs:
  inline: {content: "user=$USER cost=$$5\n"}
  file: {file: service.env, name: app}
  variable: {environment: USER}
