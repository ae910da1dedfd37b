# Patroni on the lab's PostgreSQL, for `./dev bench` alone.
FROM howdah-lab/postgres:18
RUN apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends catatonit python3-venv \
 && apt-get clean
COPY machine-ca.crt /etc/
ARG PIP_INDEX_URL
# A later urllib3 refuses the lab's API server, whose certificate has no authority key identifier.
RUN python3 -m venv /opt/patroni \
 && /opt/patroni/bin/pip install --quiet --no-cache-dir --cert /etc/machine-ca.crt \
    'patroni[psycopg2-binary]==4.1.5' urllib3==2.3.0
ENV PATH=${PATH}:/opt/patroni/bin
