# Stands in for the stock image with conda-forge's build, which works only at the path where it was installed.
FROM howdah-lab/postgres-base:1
ARG PREFIX
COPY . ${PREFIX}
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:${PREFIX}/bin
