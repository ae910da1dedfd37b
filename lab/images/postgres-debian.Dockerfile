# Stands in for the stock image with Debian's package, which has the same folders.
ARG PARENT
FROM ${PARENT}
ARG MAJOR
RUN mkdir -p /etc/postgresql-common \
 && echo 'create_main_cluster = false' > /etc/postgresql-common/createcluster.conf \
 && apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    -o Dpkg::Options::=--force-confold postgresql-${MAJOR} \
 && apt-get clean
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/usr/lib/postgresql/${MAJOR}/bin
