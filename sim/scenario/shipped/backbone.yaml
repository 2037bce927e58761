version: 1
# `--topology` runs this when no scenario is named.
about: Small services arrive all over a network. The settings are frugal enough for 100,000 nodes.
duration: 10m
topology: topozoo/Geant2012
controller: false
zone_size: 20
compare: [central, all-knowing]
agent: {timing: wan, detector: "off"}

nodes:
  pi: {count: 150, cpus: 4, memory: 2G}
  nuc: {count: 50, cpus: 8, memory: 16G}

workloads:
  small:
    count: 70
    compose:
      services:
        app:
          image: sensor:1
          deploy: {resources: {reservations: {cpus: "0.25", memory: 256M}}}
  large:
    count: 30
    compose:
      services:
        app:
          image: detector:1
          x-fogorch: {radar: {cpu: 3.5, memory: 3}}
