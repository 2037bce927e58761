version: 1
about: What `make bench NAME=fidelity` runs, on real processes and simulated. The edge fills up, and two nodes die.
duration: 100s
topology: tree/1x1
links: {delay: 0ms}
compare: none
agent: {taint_at: disk=100}

nodes:
  box: {count: 5, cpus: 2, memory: 1G}
  rack: {count: 2, cpus: 4, memory: 4G, tier: fog}

workloads:
  small:
    count: 14
    until: 50s
    use: &idle {share: 0}
    compose:
      services:
        app: {image: "app:1", deploy: {resources: {reservations: {cpus: "0.25", memory: 128M}}}}
  large:
    count: 10
    until: 50s
    use: *idle
    compose:
      services:
        app: {image: "app:1", deploy: {resources: {reservations: {cpus: "0.5", memory: 384M}}}}

faults:
  - {at: 60s, crash: box-2}
  - {at: 80s, crash: rack-1}
