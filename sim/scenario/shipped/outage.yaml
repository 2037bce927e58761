version: 1
about: >
  Replicated services on a national backbone, through a bad quarter of an hour: machines crash, messages get
  lost, a city is cut off, and another goes dark.
duration: 15m
topology: sndlib/polska
controller: false
nodes:
  server: {count: 48, cpus: 4, memory: 8G}

workloads:
  shop:
    count: 20
    until: 1m
    compose:
      services:
        web:
          image: shop:1
          deploy:
            replicas: 3
            resources: {reservations: {cpus: "0.5", memory: 512M}}
            placement: {preferences: [spread: node.zone]}
          x-fogorch: {on_zone_loss: replace}
  sensor:
    count: 60
    until: 1m
    compose:
      services:
        app: {image: "sensor:1", x-fogorch: {radar: {cpu: 2.5, memory: 2}}}

faults:
  - {at: 2m, for: 7m, crash: 15%}
  - {at: 5m, for: 1m, loss: 10%}
  - {at: 8m, for: 2m, isolate: gdansk}
  - {at: 11m, for: 3m, crash: warsaw}
