# Debian's pgBackRest, for `./dev bench` alone. It knows no PostgreSQL later than 17.
FROM howdah-lab/postgres:17-trixie
RUN apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends pgbackrest \
 && apt-get clean \
 && rm -f /etc/pgbackrest.conf
