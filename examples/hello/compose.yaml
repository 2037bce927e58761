# Three web servers. They publish the same port, so each lands on a node of its own.
name: hello
services:
  web:
    image: ${BUSYBOX:-busybox:1.36}
    command: [sh, -c, "trap exit TERM; hostname > /tmp/index.html; httpd -f -h /tmp & wait"]
    ports: ["8080:80"]
    deploy: {replicas: 3}
    x-fogorch:
      radar: {cpu: 1, memory: 0, net_out: 2}
