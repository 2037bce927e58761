services:
  root: {image: "root:$FROM_DOTENV", volumes: ["./conf:/conf"], env_file: lib.env}
  worker: {extends: root, environment: [A=base, B=base], build: .}
  unread: {no_such_key: 1}
