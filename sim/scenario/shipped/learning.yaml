version: 1
about: >
  Forty shops run the same twelve images, each with its own load. The charts ask for more than twice the memory
  of a shop's box, and the services use a fifth of what they ask for. The last shop opens at noon on the third
  day, and the figures are for its first hour. Compare with --set learning=zone.
duration: 73h
topology: tree/4x10
controller: {round_every: 6h}
agent: {timing: wan, detector: "off"}
timers: {stretch: 24}
measure: {from: 60h, until: 61h, sites: edge-4-10}

nodes:
  box: {count: 40, cpus: 4, memory: 4G}

workloads:
  shop:
    per_site: 1
    sites: ["edge-[123]-*", "edge-4-?"]
    until: 1h
    use: &use {share: 20%, spread: 30%, daily: 50%, noise: 25%}
    compose: &stack
      services:
        till:
          {image: "shop/till:1", deploy: &here {placement: {constraints: ["node.zone == ${ZONE}"]}},
           x-fogorch: {radar: {cpu: 3, memory: 3}}}
        orders: {image: "shop/orders:1", deploy: *here, x-fogorch: {radar: {cpu: 3, memory: 3}}}
        stock: {image: "shop/stock:1", deploy: *here, x-fogorch: {radar: {cpu: 2.5, memory: 3}}}
        prices: {image: "shop/prices:1", deploy: *here, x-fogorch: {radar: {cpu: 2.5, memory: 2.5}}}
        loyalty: {image: "shop/loyalty:1", deploy: *here, x-fogorch: {radar: {cpu: 2.5, memory: 2.5}}}
        camera: {image: "shop/camera:1", deploy: *here, x-fogorch: {radar: {cpu: 4, memory: 3}}}
        signage: {image: "shop/signage:1", deploy: *here, x-fogorch: {radar: {cpu: 3, memory: 2.5}}}
        payments: {image: "shop/payments:1", deploy: *here, x-fogorch: {radar: {cpu: 2.5, memory: 2.5}}}
        search: {image: "shop/search:1", deploy: *here, x-fogorch: {radar: {cpu: 3, memory: 3}}}
        sync: {image: "shop/sync:1", deploy: *here, x-fogorch: {radar: {cpu: 2.5, memory: 2.5}}}
        broker: {image: "shop/broker:1", deploy: *here, x-fogorch: {radar: {cpu: 2, memory: 2.5}}}
        reports: {image: "shop/reports:1", deploy: *here, x-fogorch: {radar: {cpu: 3, memory: 3}}}
  newcomer: {count: 1, sites: edge-4-10, from: 60h, until: 60h, use: *use, compose: *stack}

faults:
  - {at: 0, for: 3598m, crash: edge-4-10}
