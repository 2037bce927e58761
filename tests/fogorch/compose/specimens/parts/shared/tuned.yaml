services:
  cache: {mem_limit: $SIZE}
