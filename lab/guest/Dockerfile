# An ordinary Debian 13: systemd, cgroup v2, nftables, Docker with containerd's image store, and a user who is not root.
FROM howdah-lab/debian:13
RUN apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    docker.io docker-cli docker-buildx docker-registry apparmor dbus kmod linux-image-amd64 nftables procps systemd-sysv udev zstd \
 && apt-get clean
RUN useradd --create-home --groups docker dev \
 && mkdir -p /etc/docker /etc/sysctl.d \
 && echo '{"features": {"containerd-snapshotter": true}, "registry-mirrors": ["http://127.0.0.1:5000"]}' >/etc/docker/daemon.json \
 && echo '{version: 0.1, storage: {filesystem: {rootdirectory: /var/lib/docker-registry}}, http: {addr: "127.0.0.1:5000"}}' \
    >/etc/docker/registry/config.yml \
 && echo fs.inotify.max_user_instances=512 >/etc/sysctl.d/lab.conf \
 && systemctl mask serial-getty@ttyS0.service
COPY inside /usr/local/sbin/
COPY inside.service /etc/systemd/system/
RUN systemctl enable inside.service
