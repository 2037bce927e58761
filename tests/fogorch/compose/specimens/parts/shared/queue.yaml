services:
  queue: {image: queue, group_add: [1], deploy: {placement: {constraints: [node.zone == a]}}}
