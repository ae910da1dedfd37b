# Stands in for postgres:17 with Debian's package, which has the stock image's folders.
FROM howdah-lab/postgres-base:1
RUN mkdir -p /etc/postgresql-common \
 && echo 'create_main_cluster = false' > /etc/postgresql-common/createcluster.conf \
 && apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    -o Dpkg::Options::=--force-confold postgresql-17 \
 && apt-get clean
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/usr/lib/postgresql/17/bin
