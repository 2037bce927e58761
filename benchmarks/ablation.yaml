about: Each deployment replays one machine, and asks for what that did. All have one image, so only charts tell them apart.
duration: 7d
topology: tree/1x2
controller: {round_every: 6h}
agent: {timing: wan, detector: "off"}
measure: {from: 4d}
compare: [central, vpa, all-knowing]
nodes:
  box: {count: 6, cpus: 8, memory: 16G}
workloads:
  vm:
    count: 160
    until: 12h
    compose:
      services:
        app: {image: "vm:1"}
