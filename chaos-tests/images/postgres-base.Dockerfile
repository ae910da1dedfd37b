# What the stock postgres image has besides PostgreSQL: its user, its locale, nss_wrapper and its stop signal.
ARG PARENT
FROM ${PARENT}
RUN groupadd --gid 999 postgres \
 && useradd --uid 999 --gid 999 --home-dir /var/lib/postgresql postgres \
 && apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends libnss-wrapper locales tzdata \
 && apt-get clean \
 && localedef --inputfile en_US --charmap UTF-8 en_US.UTF-8
ENV LANG=en_US.utf8
STOPSIGNAL SIGINT
