# What the stock postgres image has besides PostgreSQL: its user, folders, locale, nss_wrapper, entrypoint and stop signal.
# The entrypoint fails where the stock one would make a database of its own.
ARG PARENT
FROM ${PARENT}
RUN groupadd --gid 999 postgres \
 && useradd --uid 999 --gid 999 --home-dir /var/lib/postgresql postgres \
 && apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends libnss-wrapper locales tzdata \
 && apt-get clean \
 && localedef --inputfile en_US --charmap UTF-8 en_US.UTF-8 \
 && install -d -o postgres -g postgres -m 1777 /var/lib/postgresql /var/lib/postgresql/data /var/run/postgresql \
 && printf '#!/bin/sh\n[ "$1" != postgres ] && exec "$@"\n' > /usr/local/bin/docker-entrypoint.sh \
 && chmod +x /usr/local/bin/docker-entrypoint.sh
ENV LANG=en_US.utf8 PGDATA=/var/lib/postgresql/data
VOLUME /var/lib/postgresql/data
EXPOSE 5432
ENTRYPOINT ["docker-entrypoint.sh"]
CMD ["postgres"]
STOPSIGNAL SIGINT
