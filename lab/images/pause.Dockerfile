# The process that holds a pod's namespaces.
FROM scratch
COPY --from=howdah-lab/host:1 /usr/bin/catatonit /pause
ENTRYPOINT ["/pause", "-P"]
