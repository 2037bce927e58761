version: 1
about: >
  More work arrives than the fleet can hold, in all sizes, and each piece reserves what it needs. How much of it
  runs, beside a scheduler that knows everything?
duration: 10m
topology: sndlib/abilene
controller: false
zone_size: 12
agent: {timing: wan}

nodes:
  small: {count: 24, cpus: 4, memory: 4G}
  large: {count: 12, cpus: 8, memory: 16G}

workloads:
  light:
    count: 180
    lifetime: 15m
    compose:
      services:
        app: {image: "light:1", deploy: {resources: {reservations: {cpus: "0.5", memory: 256M}}}}
  busy:
    count: 80
    lifetime: 15m
    compose:
      services:
        app: {image: "busy:1", deploy: {resources: {reservations: {cpus: "2", memory: 1G}}}}
  big:
    count: 80
    lifetime: 15m
    compose:
      services:
        app: {image: "big:1", deploy: {resources: {reservations: {cpus: "1", memory: 3G}}}}
