# All that the Dockerfile's first stage needs for prebuilt binaries. The classic builder compares the whole
# file system after each step, so a small base makes a new build reach the lab sooner.
FROM howdah-lab/host:1 AS host
RUN mkdir /small \
 && cp --parents --dereference /bin/sh /bin/chmod /etc/ssl/certs/ca-certificates.crt /small \
 && ldd /bin/sh /bin/chmod | grep -o '/[^ ]*\.so[^ ]*' | sort -u | xargs cp --parents --dereference -t /small
LABEL dev.howdah.stage=build

FROM scratch
COPY --from=host /small /
