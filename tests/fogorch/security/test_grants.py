"""Which grant each key of a Compose file takes."""

import pytest

from fogorch.client import read_compose
from fogorch.security.grants import Grant, lacking

PRIVILEGED, PATHS, DEVICES, NETWORK = Grant


@pytest.mark.parametrize(
    ("service", "top", "grant"),
    [
        ("ports: ['80:80'], user: root, cap_drop: [ALL], tmpfs: [/run], read_only: true", "", None),
        ("security_opt: [no-new-privileges:true], logging: {driver: local}, privileged: false", "", None),
        ("volumes: ['db:/db'], container_name: acme-web", "volumes: {db: {name: acme_db}}", None),
        ("networks: [back]", "networks: {back: {internal: true}}", None),
        ("network_mode: none, ipc: shareable", "", None),
        ("privileged: true", "", PRIVILEGED),
        ("cap_add: [NET_ADMIN]", "", PRIVILEGED),
        ("pid: host", "", PRIVILEGED),
        ("ipc: 'container:db'", "", PRIVILEGED),
        ("userns_mode: host", "", PRIVILEGED),
        ("security_opt: ['seccomp=unconfined']", "", PRIVILEGED),
        ("sysctls: {net.ipv4.ip_forward: 1}", "", PRIVILEGED),
        ("oom_score_adj: -1000", "", PRIVILEGED),
        ("volumes_from: ['container:db']", "", PRIVILEGED),
        ("logging: {driver: syslog}", "", PRIVILEGED),
        ("container_name: shop-web-1", "", PRIVILEGED),
        ("volumes: ['/etc:/host:ro']", "", PATHS),
        ("volumes: ['db:/db']", "volumes: {db: {name: shop_db}}", PATHS),
        ("volumes: ['db:/db']", "volumes: {db: {external: true}}", PATHS),
        ("volumes: ['db:/db']", "volumes: {db: {driver_opts: {o: bind, type: none, device: /}}}", PATHS),
        ("volumes: ['./d:/d']", "", PATHS),
        ("volumes: ['./d:/d:ro']", "", None),
        ("networks: {default: {link_local_ips: [169.254.7.7]}}", "", NETWORK),
        ("devices: ['/dev/ttyUSB0']", "", DEVICES),
        ("device_cgroup_rules: ['b 8:* rwm']", "", DEVICES),
        ("gpus: all", "", DEVICES),
        ("network_mode: host", "", NETWORK),
        ("network_mode: 'container:db'", "", NETWORK),
        ("networks: [n]", "networks: {n: {name: shop_default, external: true}}", NETWORK),
        ("networks: [n]", "networks: {n: {driver: macvlan}}", NETWORK),
        ("x-fogorch: {webhook: 'http://127.0.0.1:1/'}", "", NETWORK),
    ],
)
def test_a_key_takes_its_own_grant_and_no_other(tmp_path, service, top, grant):
    (tmp_path / "d").mkdir()
    (tmp_path / "c.yaml").write_text(f"name: acme\nservices: {{web: {{image: app, {service}}}}}\n{top}")
    groups = read_compose(tmp_path / "c.yaml").stack.groups
    assert [each for each in Grant if lacking("acme", groups, set(Grant) - {each})] == [grant] * bool(grant)
