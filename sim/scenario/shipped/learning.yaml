version: 1
about: >
  Providers ask for several times what their services use. Over two days the nodes learn that together, and
  take in the work that schedulers which go by requests leave waiting. The controller is away for six hours.
duration: 2d
topology: tree/1x2
controller: {round_every: 4h}
agent: {timing: wan, detector: "off"}
timers: {stretch: 24}

nodes:
  box: {count: 6, cpus: 4, memory: 8G}

workloads:
  api:
    count: 30
    until: 36h
    use: {cpu: 0.25, memory: 500M, daily: 50%, noise: 25%, spread: 40%}
    compose:
      services:
        app: {image: "api:1", x-fogorch: {radar: {cpu: 3.5, memory: 3.3}}}
  worker:
    count: 15
    until: 36h
    use: {cpu: 0.3, memory: 250M, noise: 60%, spread: 40%}
    compose:
      services:
        app: {image: "worker:1", x-fogorch: {radar: {cpu: 4, memory: 3}}}

faults:
  - {at: 20h, for: 6h, crash: controller}
