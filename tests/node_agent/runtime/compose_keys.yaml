# Every key that the Docker runtime honours, but cpu_rt_* and storage_opt, which few engines accept.
name: keys

x-idle: &idle
  image: busybox:local
  command: [sleep, "600"]

services:
  process:
    <<: *idle
    entrypoint: [env]
    environment: {A: b c, EMPTY: ""}
    user: "1000:1000"
    group_add: [44, "20"]
    working_dir: /tmp
    hostname: box
    domainname: example.test
    init: true
    tty: true
    stdin_open: true
    read_only: true
    stop_signal: SIGUSR1
    stop_grace_period: 1m30s
    labels: {team: blue, count: 3}
    logging: {driver: local, options: {max-size: 1m, max-file: "2"}}
    healthcheck: {test: "true", interval: 1m, timeout: 1500ms, start_period: 5s, retries: 2}
    cap_add: [NET_ADMIN]
    cap_drop: [MKNOD]
    security_opt: ["no-new-privileges:true", "seccomp:unconfined", systempaths=unconfined]
    devices: ["/dev/null:/dev/sink:rw", /dev/zero]
    device_cgroup_rules: ["c 1:3 mr"]
    ulimits: {nproc: 512, nofile: {soft: 256, hard: 512}}
    sysctls: {net.core.somaxconn: 512}
    runtime: runc
    ipc: shareable
    cgroup: host
    shm_size: 8m
    mem_limit: 64m
    mem_reservation: 32m
    memswap_limit: 128m
    mem_swappiness: 10
    oom_kill_disable: true
    oom_score_adj: 100
    pids_limit: 50
    cpu_shares: 512
    cpu_period: 50000
    cpu_quota: 25000
    cpuset: "0"
    dns: [10.77.0.254]
    dns_opt: [ndots:2]
    dns_search: [example.test]
    extra_hosts: ["camera:10.1.2.7", "six=::1"]
    expose: [81, 82/udp, 90-91]
    ports: ["8080:80", "127.0.0.1:5353:53/udp", "7000"]
    mac_address: 02:42:ac:11:00:77
    networks: [front]

  data:
    <<: *idle
    cpus: 0.5
    healthcheck: {disable: true}
    tmpfs: [/run, "/cache:size=1m,mode=700"]
    volumes:
      - plain:/plain
      - {type: volume, source: tuned, target: /tuned, read_only: true, volume: {nocopy: true}}
      - ${NODE}/made:/made:z
      - {type: bind, source: "${NODE}", target: /node, bind: {propagation: rprivate, create_host_path: false}}
      - ./conf:/conf:ro
    secrets: [key]
    configs: [{source: site, target: /etc/site}]
    links: ["process:first"]
    external_links: ["elsewhere:other"]
    networks:
      default:
      front: {aliases: [store], link_local_ips: [169.254.7.7], driver_opts: {note: x}}
      back: {priority: 5, ipv4_address: 10.200.0.9, ipv6_address: "fd00:77::9", mac_address: "02:42:ac:11:00:78"}

  borrower:
    <<: *idle
    network_mode: service:process
    ipc: service:process
    pid: service:process
    volumes_from: ["data:ro"]

  host:
    <<: *idle
    platform: linux
    network_mode: host
    uts: host
    userns_mode: host

  bridged:
    <<: *idle
    network_mode: bridge
    volumes:
      - {type: tmpfs, target: /fast, tmpfs: {size: 2m, mode: 0o750}}

  alone:
    <<: *idle
    container_name: alone
    network_mode: none

  follower:
    <<: *idle
    depends_on: [alone]
    network_mode: container:alone

  # Made, but its start fails on every machine, since it has a device that none has.
  unstarted:
    <<: *idle
    network_mode: none
    privileged: true
    cgroup_parent: elsewhere
    blkio_config:
      weight: 300
      weight_device: [{path: /dev/absent, weight: 400}]
      device_read_bps: [{path: /dev/absent, rate: 1m}]
      device_write_bps: [{path: /dev/absent, rate: 2m}]
      device_read_iops: [{path: /dev/absent, rate: 30}]
      device_write_iops: [{path: /dev/absent, rate: 40}]

networks:
  front:
    name: shared
    attachable: true
    labels: {side: front}
    driver_opts: {com.docker.network.driver.mtu: 1400}
  back:
    driver: bridge
    internal: true
    enable_ipv6: true
    ipam:
      config:
        - {subnet: 10.200.0.0/24, ip_range: 10.200.0.0/25, gateway: 10.200.0.126, aux_addresses: {a: 10.200.0.5}}
        - {subnet: "fd00:77::/64"}

volumes:
  plain:
  tuned:
    driver: local
    driver_opts: {type: tmpfs, device: tmpfs, o: size=1m}
    labels: {kind: fast}

secrets:
  key: {file: ./conf/file}

configs:
  site: {file: ./conf/file}
