include:
  - billing/compose.yaml
  - path: [shared/compose.yaml, shared/tuned.yaml]
    project_directory: shared
    env_file: lib/lib.env
services:
  template: {image: template, profiles: [never], ports: ["80"], environment: [A=1]}
  web:
    extends: template
    profiles: !reset []
    ports: ["81"]
  worker:
    extends: {file: lib/base.yaml, service: worker}
    environment: {B: own}
    depends_on: [billing]
  billing: {user: overridden}
  tools: {image: "tools:$FROM_DOTENV", profiles: [ops]}
