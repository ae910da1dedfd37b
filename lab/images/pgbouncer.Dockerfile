# Debian's PgBouncer.
FROM howdah-lab/debian:13
RUN apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends pgbouncer \
 && apt-get clean
