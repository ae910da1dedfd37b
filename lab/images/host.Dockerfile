# Every host of the lab. Kubernetes itself is mounted at /tools.
FROM howdah-lab/debian:13
RUN apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    ca-certificates catatonit conntrack containerd containernetworking-plugins e2fsprogs iproute2 iptables \
    nftables procps runc xfsprogs \
 && apt-get clean
ENV PATH=/state/bin:/usr/sbin:/usr/bin:/tools/bin KUBECONFIG=/state/inside.kubeconfig
