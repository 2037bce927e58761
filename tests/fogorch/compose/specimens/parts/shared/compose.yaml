include: [queue.yaml]
services:
  cache: {image: cache, volumes: ["./cache:/cache"]}
