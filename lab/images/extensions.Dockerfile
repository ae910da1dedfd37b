# Debian's pgvector and PostGIS.
FROM howdah-lab/postgres:17-trixie
RUN apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    postgresql-17-pgvector postgresql-17-postgis-3 postgresql-17-postgis-3-scripts \
 && apt-get clean
