version: 1
about: >
  Cameras all over a city each want a detector nearby. Batch jobs fill the edge and spill over to the fog and
  the cloud. Then a street loses power, and a district its uplink.
duration: 10m
topology: tree/3x3
controller: false
sdn: true
links:
  - {between: [cloud, fog-*], delay: 20ms, bandwidth: 1Gbit}
  - {between: [fog-*, edge-*], delay: 4ms, bandwidth: 50Mbit, loss: 0.5%}

nodes:
  box: {count: 27, cpus: 4, memory: 2G}
  rack: {count: 6, cpus: 8, memory: 16G, tier: fog}
  vm: {count: 2, cpus: 32, memory: 64G, tier: cloud}

workloads:
  camera:
    count: 36
    until: 3m
    use: {cpu: 0.6, memory: 300M, spread: 20%}
    compose:
      services:
        detector:
          image: detector:1
          x-fogorch:
            radar: {cpu: 3.2, memory: 2.3}
            near: ${DEVICE}
            max_latency_ms: 25
            on_zone_loss: replace
  batch:
    every: 3s
    from: 2m
    until: 8m
    lifetime: 5m
    use: {share: 60%}
    compose:
      services:
        job:
          image: transcoder:1
          deploy: {resources: {reservations: {cpus: "1.5", memory: 700M}}}

faults:
  - {at: 4m, for: 2m, crash: edge-1-2}
  - {at: 7m, for: 90s, cut: [cloud, fog-3]}
