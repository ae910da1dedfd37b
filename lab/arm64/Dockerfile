# Debian's PostgreSQL for arm64, on a system of the machine's own kind, so that only it and Howdah are emulated.
FROM howdah-lab/debian:13
RUN dpkg --add-architecture arm64 \
 && mkdir /etc/postgresql-common && echo 'create_main_cluster = false' >/etc/postgresql-common/createcluster.conf \
 && apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends --option Dpkg::Options::=--force-confold \
    postgresql-17:arm64 ca-certificates procps \
 && apt-get clean
