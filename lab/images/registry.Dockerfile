# Debian's registry. With PASSWORD set, it admits only the user `lab`.
FROM howdah-lab/debian:13
RUN apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends apache2-utils docker-registry \
 && apt-get clean \
 && echo '{version: 0.1, storage: {filesystem: {rootdirectory: /var/lib/docker-registry}}, http: {addr: ":5000"}}' > /etc/registry.yaml
CMD if [ -n "$PASSWORD" ]; then \
        echo "$PASSWORD" | htpasswd -iBc /etc/htpasswd lab; \
        export REGISTRY_AUTH=htpasswd REGISTRY_AUTH_HTPASSWD_REALM=lab REGISTRY_AUTH_HTPASSWD_PATH=/etc/htpasswd; \
    fi; \
    exec docker-registry serve /etc/registry.yaml
